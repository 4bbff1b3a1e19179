# Each input is an audio file.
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
