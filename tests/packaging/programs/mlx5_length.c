/* Posts a memory list of N GiB to an mlx5 queue pair that exists only in plain memory, and prints
   the length that the provider wrote into the work request. */
#include <config.h>
#include <inttypes.h>
#include <stdlib.h>

#include "mlx5.h"

#define SLOTS 16

static struct mlx5_context context;
static struct mlx5_cq cq;
static struct mlx5_qp qp;
static struct mlx5_mkey mkey = {.num_desc = 8};
static _Alignas(64) char queue[SLOTS * MLX5_SEND_WQE_BB];
static uint64_t ids[SLOTS];
static unsigned heads[SLOTS];
static uint32_t opcodes[SLOTS];

int main(int argc, char **argv) {
    int gib = atoi(argv[1]);
    struct ibv_sge pieces[8];
    for (int i = 0; i < gib; i++) pieces[i] = (struct ibv_sge){.length = 1u << 30};

    qp.ibv_qp = &qp.verbs_qp.qp;
    qp.ibv_qp->context = &context.ibv_ctx.context;
    qp.ibv_qp->send_cq = &cq.verbs_cq.cq;
    qp.max_inline_data = 256;
    qp.sq_start = queue;
    qp.sq.qend = queue + sizeof queue;
    qp.sq.wqe_cnt = qp.sq.max_post = SLOTS;
    qp.sq.wrid = ids;
    qp.sq.wqe_head = heads;
    qp.sq.wr_data = opcodes;

    struct ibv_qp_init_attr_ex attributes = {.qp_type = IBV_QPT_RC};
    struct mlx5dv_qp_init_attr extras = {
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
        .send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST,
    };
    if (mlx5_qp_fill_wr_pfns(&qp, &attributes, &extras)) return 2;
    qp.verbs_qp.qp_ex.wr_flags = IBV_SEND_INLINE;
    mlx5dv_wr_mr_list(&qp.dv_qp, &mkey.dv_mkey, IBV_ACCESS_LOCAL_WRITE, gib, pieces);
    if (qp.err) return 3;

    size_t offset = sizeof(struct mlx5_wqe_ctrl_seg) + sizeof(struct mlx5_wqe_umr_ctrl_seg);
    printf("%" PRIu64 "\n", (uint64_t)be64toh(((struct mlx5_wqe_mkey_context_seg *)(queue + offset))->len));
    return 0;
}
