# Each input is one user message.
version: 1
stages:
  - name: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    worker: ar
    memory_share: 0.1
    max_sequences: 64
    max_tokens: 256
    token_budget: 4096
    platforms:
      cpu:
        memory_share: 0.04
        token_budget: 1024
