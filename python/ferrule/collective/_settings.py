"""The settings of `ferrule.collective`."""

from ferrule._nvidia import NCCL_LIBRARY as NCCL_LIBRARY
