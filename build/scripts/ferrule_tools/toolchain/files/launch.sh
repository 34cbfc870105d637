# The body of ferrule-launch, which runs a compiler through the compiler cache and within the
# build's memory. The lines before it set: python, ccache and here.

[ -z "$CCACHE_DIR" ] || set -- "$ccache" "$@"
[ -z "$FERRULE_SLOTS" ] || set -- "$python/bin/python" -IS "$here/slot.py" "$@"
exec "$@"
