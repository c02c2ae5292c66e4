# shellcheck shell=bash
# Sourced from the repository's root, by scripts that use programs which Cargo does not bring.

tools="$PWD/target/tools"

# need PROGRAM [PACKAGE]: puts it on the PATH. Debian names each package after its program, and so does
# conda-forge unless PACKAGE is given.
need() {
    local program="$1" conda
    export PATH="$PATH:$tools/$program/bin"
    if command -v "$program" >/dev/null; then
        return
    fi
    echo "Installing $program" >&2
    if [[ $EUID -eq 0 ]] && command -v apt-get >/dev/null; then
        install_with_apt "$program"
    elif conda="$(command -v micromamba || command -v mamba || command -v conda)"; then
        "$conda" create --yes --quiet --prefix "$tools/$program" --override-channels --channel conda-forge "${2:-$program}"
    elif command -v sudo >/dev/null && command -v apt-get >/dev/null; then
        install_with_apt "$program" sudo
    else
        echo "Neither apt-get nor micromamba can be used here. Install $program, then run this again." >&2
        return 1
    fi
}

# install_with_apt PACKAGE [sudo]
install_with_apt() {
    local -a apt=("${@:2}" env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "$1"
}

# lint_or_test [ARGUMENT...]: prints which of the two a script's arguments ask for.
lint_or_test() {
    case "$*" in
    "") echo test ;;
    lint | --lint) echo lint ;;
    *)
        echo "Usage: $0 [--lint]" >&2
        return 2
        ;;
    esac
}

background=()

# in_background COMMAND...: starts it, and prints its output in one piece when it ends.
in_background() {
    (
        output="$("$@" 2>&1)" && status=0 || status=$?
        printf '%s\n%s\n' "$*" "$output"
        exit "$status"
    ) &
    background+=("$!")
}

# await_background: fails if any such command did.
await_background() {
    local job
    for job in "${background[@]}"; do
        wait "$job"
    done
}
