/* MPI-IO. */
#include <unistd.h>

#include "cases.h"

/* It takes several rounds, and the read runs past the end of the file. */
CASE(interleaved_runs_are_written_and_read, MPI_THREAD_SINGLE) {
    enum { COUNT = 300000 };
    static long own[COUNT + 5], all[3 * COUNT];
    char path[] = "/tmp/matchwire-mpi-XXXXXX";
    int count;
    MPI_Datatype cyclic;
    MPI_Status status;
    MPI_File file;
    if (rank == 0) CHECK(close(mkstemp(path)) == 0);
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, WORLD);
    CHECK(MPI_File_open(WORLD, path, MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_Type_create_resized(MPI_LONG, 0, ranks * sizeof(long), &cyclic);
    MPI_Type_commit(&cyclic);
    MPI_File_set_view(file, rank * sizeof(long), MPI_LONG, cyclic, "native", MPI_INFO_NULL);
    for (long i = 0; i < COUNT; i++) own[i] = i * ranks + rank;
    MPI_File_write_at_all(file, 0, own, COUNT, MPI_LONG, &status);

    memset(own, 0, sizeof own);
    MPI_File_read_at(file, 0, own, COUNT + 5, MPI_LONG, &status);
    MPI_Get_count(&status, MPI_LONG, &count);
    CHECK(count == COUNT && own[COUNT] == 0);
    for (long i = 0; i < COUNT; i++) CHECK(own[i] == i * ranks + rank);
    MPI_File_set_view(file, 0, MPI_LONG, MPI_LONG, "native", MPI_INFO_NULL);
    MPI_File_read_all(file, all, ranks * COUNT, MPI_LONG, &status);
    for (long i = 0; i < ranks * COUNT; i++) CHECK(all[i] == i);
    MPI_File_close(&file);
}
