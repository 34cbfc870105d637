"""Plug-ins for other frameworks. Each module imports its framework, and nothing else imports these.

dcp     a storage writer and reader for `torch.distributed.checkpoint`
verl    a checkpoint engine
vllm    a weight transfer backend, and the trainer's side of it
"""
