# The body of cc and c++. The lines before it set: zig, config, mode, cache, source and python.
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

option=
for word do
    shift
    if [ -n "$option" ]; then
        foreign "$word" || set -- "$@" "$option" "$word"
        option=
        continue
    fi
    case $word in
        -I | -L | -isystem | -idirafter) option=$word; continue ;;
        -I* | -L*) foreign "${word#-?}" && continue ;;
        -isystem*) foreign "${word#-isystem}" && continue ;;
        -march=native | -mtune=native | -mcpu=native) continue ;;
        -stdlib=* | -fuse-ld=* | -static-libstdc++ | -static-libgcc) continue ;;
        /*.a | /*.so | /*.so.*)
            if foreign "$word"; then
                echo "error: the build links this machine's library $word" >&2
                exit 1
            fi ;;
    esac
    set -- "$@" "$word"
done

exec "$zig" clang --driver-mode="$mode" --no-default-config --config="$config" "$@" -g0
