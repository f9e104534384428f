# shellcheck shell=bash
# Sourced by scripts/test and scripts/lint, from the repository's root: sets up and configures the
# one build that they share.

python=$PWD/.deps/python/bin/python
export PATH=$PATH:$PWD/.deps/promtool
export KVFERRY_BUILD_DIR=${KVFERRY_BUILD_DIR:-$PWD/build/default}
# Makes paths relative, so that the wheel's build, in a folder beside this one, reuses its objects.
export CCACHE_BASEDIR=$PWD

configure() {
  cmake --preset default -B "$KVFERRY_BUILD_DIR" --log-level=WARNING -DKVFERRY_PYTHON=ON \
    -DPython_EXECUTABLE="$python" >/dev/null
}

# `run_stages NAME...` calls stage_NAME for each, even after one has failed, and sums up.
run_stages() {
  local stage started status summary='' failed=0
  for stage; do
    printf '\n== %s\n' "$stage"
    started=$SECONDS
    # Within a condition, bash would ignore the stage's own failing commands.
    set +e
    (set -e; "stage_$stage")
    status=$?
    set -e
    ((status == 0)) || failed=1
    summary+=$(printf '\n%-13s %-6s %4d s' "$stage" "$( ((status == 0)) && echo ok || echo FAILED)" \
      $((SECONDS - started)))
  done
  echo "$summary"
  return $failed
}
