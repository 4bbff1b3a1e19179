# Sourced by the lanes that run accel inside an engine whose wheel is built for CUDA.
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# engine_tests PACKAGE PYTEST_ARGUMENTS...: installs two arrays that the lane has set, and tests.
# `alone` come without their requirements, among which are CUDA's torch and kernels. `imported` is
# what they import on the way to attention.
engine_tests() {
  local package=$1 name
  shift
  alone+=(apache-tvm-ffi==0.1.11 torchvision==0.28.0 xgrammar==0.2.9)
  imported+=(aiohttp blake3 einops gguf jsonschema loguru msgspec openai-harmony partial-json-parser
    prometheus-client pybase64 pyzmq scipy sentencepiece tiktoken uvloop)
  name=$package-$(echo "${alone[@]}" "${imported[@]}" | cksum | tr -dc 0-9)
  local into=(--no-compile --no-warn-conflicts --upgrade --target "$venv/$name")
  install development --requirement "$root/requirements-dev.txt"
  install "$name" "${into[@]}" "${imported[@]}"
  install "$name-alone" "${into[@]}" --no-deps "${alone[@]}"

  cd "$root"
  export PYTHONPATH=$root/tests/integrations/without_kernels:$venv/$name
  export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # the engine's pins may hide a package that has one
  python -c "import $package" # fails here, where the tests would skip
  exec python -m pytest --quiet "tests/integrations/$package" "$@"
}
