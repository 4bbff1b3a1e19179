# Each input is a text.
version: 1
stages:
  - name: embed
    model: sentence-transformers/all-MiniLM-L6-v2
    worker: generation
    pooling: mean
    normalize: true
    token_budget: 8192
