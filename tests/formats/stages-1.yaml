version: 1
stages:
  - model: some/model
    worker: ar
    input: audio
    language: no
    memory_share: 5e-1
    op_priority: {rms_norm: [native]}
    platforms:
      npu:
        dtype: fp16
