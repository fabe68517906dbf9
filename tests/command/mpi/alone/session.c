/* Rank 1 finalizes its session and fails, while the others compute for longer than the test waits. */
#include <mpi.h>
#include <unistd.h>

int main(void) {
    MPI_Session session;
    MPI_Group world;
    int rank;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
    MPI_Group_rank(world, &rank);
    MPI_Group_free(&world);
    if (rank != 1) sleep(600);
    MPI_Session_finalize(&session);
    return rank == 1 ? 3 : 0;
}
