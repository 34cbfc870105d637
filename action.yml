name: Ferrule release
description: Build an sdist and tested Linux wheels for each Python and CPU, with no Docker

inputs:
  project:
    description: The project's folder, or its sdist
    default: .
  out:
    description: The folder for the sdist and the wheels
    default: dist
  python:
    description: Versions such as 3.10,3.12. By default, all that the project supports
    default: ""
  arch:
    description: x86_64, aarch64 or both, with a comma between. By default, both
    default: ""
  args:
    description: More options of `ferrule-tools release`, quoted as for a shell, with no expansion
    default: ""
  cache:
    description: Whether to keep the toolchain, the Pythons and compiled files between runs
    default: "true"
  cache-size:
    description: The most that is kept
    default: 5G

runs:
  using: composite
  steps:
    - name: Install ferrule-tools
      id: install
      shell: bash
      env:
        INPUTS: ${{ toJSON(inputs) }}
      run: |
        python3 -m venv "$RUNNER_TEMP/ferrule-tools"
        "$RUNNER_TEMP/ferrule-tools/bin/pip" install --quiet "$GITHUB_ACTION_PATH/build/scripts"
        # Jobs with other inputs need other toolchains, so each set of inputs has its own cache.
        inputs=$(sha256sum <<<"$INPUTS" | cut -c1-16)
        echo "prefix=ferrule-$RUNNER_ARCH-$inputs-" >>"$GITHUB_OUTPUT"
        echo "folder=${XDG_CACHE_HOME:-$HOME/.cache}/ferrule" >>"$GITHUB_OUTPUT"

    - name: Restore the cache
      if: inputs.cache == 'true'
      uses: actions/cache/restore@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
      with:
        path: ${{ steps.install.outputs.folder }}
        key: ${{ steps.install.outputs.prefix }}${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.install.outputs.prefix }}

    - name: Build and test the release
      shell: bash
      env:
        RELEASE_PROJECT: ${{ inputs.project }}
        RELEASE_OUT: ${{ inputs.out }}
        RELEASE_PYTHON: ${{ inputs.python }}
        RELEASE_ARCH: ${{ inputs.arch }}
        RELEASE_ARGS: ${{ inputs.args }}
      run: |
        # xargs reads quotes as a shell does, and expands nothing.
        xargs --no-run-if-empty printf '%s\0' <<<"$RELEASE_ARGS" >"$RUNNER_TEMP/ferrule-args"
        mapfile -d '' options <"$RUNNER_TEMP/ferrule-args"
        status=0
        "$RUNNER_TEMP/ferrule-tools/bin/ferrule-tools" release "--out=$RELEASE_OUT" \
          ${RELEASE_PYTHON:+"--python=$RELEASE_PYTHON"} ${RELEASE_ARCH:+"--arch=$RELEASE_ARCH"} \
          "${options[@]}" -- "$RELEASE_PROJECT" | tee "$RUNNER_TEMP/ferrule-grid" || status=$?
        # Indented, so that Markdown shows it as it is.
        sed 's/^/    /' "$RUNNER_TEMP/ferrule-grid" >>"$GITHUB_STEP_SUMMARY"
        exit "$status"

    # These run after a failed cell too, so that the next attempt starts warm.
    - name: Prune the cache
      if: ${{ !cancelled() && inputs.cache == 'true' && steps.install.outcome == 'success' }}
      shell: bash
      env:
        SIZE: ${{ inputs.cache-size }}
      run: '"$RUNNER_TEMP/ferrule-tools/bin/ferrule-tools" cache prune "--max-size=$SIZE"'

    - name: Save the cache
      if: ${{ !cancelled() && inputs.cache == 'true' && steps.install.outcome == 'success' }}
      uses: actions/cache/save@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
      with:
        path: ${{ steps.install.outputs.folder }}
        key: ${{ steps.install.outputs.prefix }}${{ github.run_id }}-${{ github.run_attempt }}
