// The kill of recovery.rs, for an MPI library with ULFM. Its argument is the victim's rank.

#include <mpi.h>
#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WARM_UP = 200 };

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long one = 1, count;
    for (int round = 0;; round++) {
        if (round == WARM_UP && rank == atoi(argv[1])) {
            printf("killed %lld\n", now());
            fflush(stdout);
            raise(SIGKILL);
        }
        if (MPI_Allreduce(&one, &count, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD) != MPI_SUCCESS) break;
    }
    MPI_Comm rest;
    MPIX_Comm_revoke(MPI_COMM_WORLD);
    MPIX_Comm_shrink(MPI_COMM_WORLD, &rest);
    MPI_Allreduce(&one, &count, 1, MPI_LONG, MPI_SUM, rest);
    long long recovered = now();
    MPI_Barrier(rest);
    if (count == size - 1) printf("recovered %lld\n", recovered);
    fflush(stdout);
    return MPI_Finalize();
}
