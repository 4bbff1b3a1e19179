# Sourced by the other scripts: makes .venv on first use and puts it on the PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# install NAME PIP_ARGUMENTS...: runs pip again only when the project's requirements have changed.
install() {
  local stamp=$venv/installed-$1 wanted
  wanted=$(cat "$root/pyproject.toml" "$root/requirements-dev.txt" | cksum)
  shift
  [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
  echo "Installing into $venv. The first time takes a few minutes." >&2
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
  echo "$wanted" >"$stamp"
}

[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
export PATH=$venv/bin:$PATH
install torch torch==2.13.0  # the version that development uses; the package takes 2.11 and later
install package --editable "$root[transformers]"
