# Each input is an audio file, whose text goes to the chat model.
version: 1
stages:
  - name: transcribe
    model: openai/whisper-tiny
    worker: ar
    input: audio
    memory_share: 0.1
    max_sequences: 32
    platforms:
      cpu:
        max_sequences: 8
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
