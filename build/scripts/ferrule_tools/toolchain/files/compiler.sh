# The body of each compiler. The lines before it set: python, here, real, linker, cache, source
# and debug.
# It drops options that would bring in this machine's headers, libraries or CPU.

foreign() {
    case $1 in
        "$python"/include/python3*) return 1 ;;
        "$python"/*) return 0 ;;
        "$cache"/* | "$source" | "$source"/*) return 1 ;;
        /usr | /usr/* | /lib* | /include* | /opt/*) return 0 ;;
    esac
    return 1
}

# Sets `found` to the sysroot's or a named library's version of a header folder or a library in /usr.
in_target() {
    case $1 in
        /usr/include/?* | /usr/local/include/?*) inside=include/${1#*/include/} ;;
        /*.a | /*.so) inside=lib/${1##*/} ;;
        *) return 1 ;;
    esac
    rest=$FERRULE_PREFIXES:
    while [ -n "${rest#:}" ]; do
        found=${rest%%:*}/$inside
        [ ! -e "$found" ] || return 0
        rest=${rest#*:}
    done
    return 1
}

option=
compiles=
for word do
    shift
    if [ -n "$option" ]; then
        if ! foreign "$word"; then
            set -- "$@" "$option" "$word"
        elif in_target "$word"; then
            set -- "$@" "$option" "$found"
        fi
        option=
        continue
    fi
    case $word in
        -I | -L | -isystem | -idirafter | -iquote) option=$word; continue ;;
        -I/* | -L/* | -isystem/* | -idirafter/* | -iquote/*)
            path=/${word#*/}
            if foreign "$path"; then
                in_target "$path" || continue
                word=${word%%/*}$found
            fi ;;
        -c) compiles=yes ;;
        # gfortran puts a source's path into its error messages, whatever -ffile-prefix-map says.
        "$cache"/*.[fF] | "$cache"/*.[fF][0-9][0-9] | "$cache"/*.for | "$cache"/*.FOR)
            word=$(realpath -m --relative-to=. "$word") ;;
        -march=native | -mtune=native | -mcpu=native) continue ;;
        -stdlib=* | -fuse-ld=* | -static-libstdc++ | -static-libgcc) continue ;;
        /*.a | /*.so | /*.so.*)
            if foreign "$word" && in_target "$word"; then
                word=$found
            elif foreign "$word"; then
                echo "error: the build links this machine's library $word" >&2
                exit 1
            fi ;;
    esac
    set -- "$@" "$word"
done

if [ -n "$compiles" ]; then
    set -- "$here/ferrule-launch" "$real" "$@" "$debug"
else
    set -- "$real" $linker "$@" "$debug"
fi
[ -n "$FERRULE_PROBES" ] || exec "$@"

# A build hides the output of its probes, so a failed one is also written to FERRULE_PROBES.
{ said=$("$@" 2>&1 >&3); status=$?; } 3>&1
[ -z "$said" ] || printf '%s\n' "$said" >&2
[ $status = 0 ] || printf 'failed: %s\n%s\n' "$*" "$said" >>"$FERRULE_PROBES"
exit $status
