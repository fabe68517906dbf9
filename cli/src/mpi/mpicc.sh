#!/bin/sh
# Compiles and links a C program, or as mpicxx a C++ one, against matchwire's MPI library.
# With -show it prints the command instead. MPICH_CC and MPICH_CXX name the compilers, as they do for MPICH's own.
prefix=$(dirname "$(dirname "$(readlink -f "$0")")")
case $0 in
*cxx) compiler=${MPICH_CXX:-c++} ;;
*) compiler=${MPICH_CC:-cc} ;;
esac

shows=false links=true
for argument; do
    shift
    case $argument in
    -show | -link-info | -link_info) shows=true && continue ;;
    -compile-info | -compile_info) shows=true links=false && continue ;;
    -c | -S | -E | -M | -MM) links=false ;;
    esac
    set -- "$@" "$argument"
done

set -- "-I$prefix/include" "$@"
if $links; then
    set -- "$@" "-L$prefix/lib" "-Wl,-rpath,$prefix/lib" -lmpi
fi
if $shows; then
    printf '%s\n' "$compiler $*"
else
    # shellcheck disable=SC2086 # The compiler may be several words, as with ccache.
    exec $compiler "$@"
fi
