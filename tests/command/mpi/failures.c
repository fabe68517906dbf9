/* Ranks that die, or leave too soon. */
#include <signal.h>

#include "cases.h"

CASE(a_wait_for_a_finalized_rank_is_an_error, MPI_THREAD_SINGLE) {
    int word;
    MPI_Request request;
    if (rank == 1) return;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(is_error(MPI_Recv(&word, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_OTHER, "MPI_Finalize"));
    CHECK(is_error(MPI_Ssend(&word, 1, MPI_INT, 1, 0, WORLD), MPI_ERR_OTHER, "rank 1"));
    CHECK(MPI_Barrier(WORLD) != MPI_SUCCESS);
    MPI_Ibarrier(WORLD, &request);
    CHECK(is_error(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_OTHER, "MPI_Finalize"));
}

CASE(a_revocation_ends_a_first_nonblocking_collective, MPI_THREAD_SINGLE) {
    for (int round = 0; round < 3; round++) {
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
        MPI_Barrier(WORLD);
        /* The last round has no revocation, and may have the channel of an earlier one. */
        if (rank == round && round < 2) {
            MPIX_Comm_revoke(comm);
        } else {
            MPI_Ibarrier(comm, &request);
            int code = MPI_Wait(&request, MPI_STATUS_IGNORE);
            CHECK(round == 2 ? code == MPI_SUCCESS : is_error(code, MPIX_ERR_REVOKED, "revoked"));
        }
        MPI_Comm_free(&comm);
        MPI_Barrier(WORLD);
    }
}

CASE(a_rank_dies_and_the_others_shrink, MPI_THREAD_SINGLE) {
    int word, size, code, total = 0;
    MPI_Comm survivors;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 2) raise(SIGKILL);
    code = MPI_Recv(&word, 1, MPI_INT, rank == 0 ? MPI_ANY_SOURCE : 0, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(is_error(code, rank == 0 ? MPIX_ERR_PROC_FAILED : MPIX_ERR_REVOKED, "MPI_Recv"));
    MPIX_Comm_revoke(WORLD);
    CHECK(MPIX_Comm_shrink(WORLD, &survivors) == MPI_SUCCESS);
    MPI_Comm_size(survivors, &size);
    MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, survivors);
    CHECK(size == 3 && total == 0 + 1 + 3);
}

CASE(a_rank_dies_and_the_others_wait, MPI_THREAD_SINGLE) {
    int word;
    if (rank == 1) raise(SIGKILL);
    MPI_Recv(&word, 1, MPI_INT, rank == 0 ? 1 : 0, 0, WORLD, MPI_STATUS_IGNORE);
}
