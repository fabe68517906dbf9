/* Cancelling, completing, threads and bad arguments. */
#include <pthread.h>
#include <unistd.h>

#include "cases.h"

enum { LONG = 1 << 20 };

CASE(a_cancelled_send_is_never_received, MPI_THREAD_SINGLE) {
    static char data[LONG];
    MPI_Request requests[3];
    MPI_Status status;
    int flag, other = 1 - rank;
    MPI_Issend(data, 1, MPI_CHAR, other, 1, WORLD, &requests[0]);
    MPI_Isend(data, LONG, MPI_CHAR, other, 1, WORLD, &requests[1]);
    MPI_Send_init(data, LONG, MPI_CHAR, other, 1, WORLD, &requests[2]);
    MPI_Start(&requests[2]);
    /* The receiver has heard of them by the time of the cancel. */
    MPI_Probe(other, 1, WORLD, &status);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 3; i++) {
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &status);
        MPI_Test_cancelled(&status, &flag);
        CHECK(flag);
    }
    MPI_Request_free(&requests[2]);
    MPI_Barrier(WORLD);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, &status);
    CHECK(!flag);
}

/* The failure of the third must be told in the statuses of those that had been completed before it. */
CASE(requests_of_every_kind_are_completed_together, MPI_THREAD_SINGLE) {
    int other = 1 - rank, out[2] = {rank, 7}, first, second, total, count;
    MPI_Request requests[6] = {MPI_REQUEST_NULL};
    MPI_Status statuses[6];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    memset(statuses, 0x55, sizeof statuses);
    MPI_Irecv(&first, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &requests[1]);
    MPI_Irecv(&second, 1, MPI_INT, other, 4, WORLD, &requests[2]);
    MPI_Isend(out, 1, MPI_INT, other, 3, WORLD, &requests[3]);
    MPI_Isend(out, 2, MPI_INT, other, 4, WORLD, &requests[4]);
    MPI_Iallreduce(&out[1], &total, 1, MPI_INT, MPI_SUM, WORLD, &requests[5]);

    CHECK(MPI_Waitall(6, requests, statuses) == MPI_ERR_IN_STATUS);
    MPI_Get_count(&statuses[1], MPI_INT, &count);
    CHECK(statuses[1].MPI_SOURCE == other && statuses[1].MPI_TAG == 3 && count == 1 && first == other);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_SUCCESS);
    CHECK(is_error(statuses[2].MPI_ERROR, MPI_ERR_TRUNCATE, "8 bytes"));
    CHECK(MPI_Waitall(6, requests, MPI_STATUSES_IGNORE) == MPI_SUCCESS && total == 14);
}

CASE(blocking_and_nonblocking_collectives_keep_an_order_each, MPI_THREAD_SINGLE) {
    for (int early = 0; early < ranks; early++) {
        int total, word = rank;
        MPI_Comm copy;
        MPI_Request requests[3];
        if (rank != early) MPI_Barrier(WORLD);
        MPI_Iallreduce(&rank, &total, 1, MPI_INT, MPI_SUM, WORLD, &requests[0]);
        MPI_Ibcast(&word, 1, MPI_INT, early, WORLD, &requests[1]);
        MPI_Comm_idup(WORLD, &copy, &requests[2]);
        if (rank == early) MPI_Barrier(WORLD);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        MPI_Comm_free(&copy);
        CHECK(total == 3 && word == early);
    }
}

/* The barrier is long enough for a wait to look for reasons to give up. */
CASE(a_message_to_itself_outlasts_another_wait, MPI_THREAD_SINGLE) {
    int word = 0, flag;
    MPI_Request request;
    MPI_Status status;
    MPI_Issend(&ranks, 1, MPI_INT, rank, 1, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Isendrecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 2, &word, 1, MPI_INT, rank, 2, WORLD, &request);
    if (rank == 1) usleep(300000);
    MPI_Barrier(WORLD);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    MPI_Recv(&word, 1, MPI_INT, rank, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(flag && word == ranks);
}

CASE(bad_arguments_get_their_class_and_a_message, MPI_THREAD_SINGLE) {
    int word = 0;
    MPI_Comm freed, copy;
    MPI_Datatype loose;
    MPI_Request request = WORLD;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_dup(WORLD, &copy);
    freed = copy;
    MPI_Comm_free(&copy);
    MPI_Type_contiguous(1, MPI_INT, &loose);
    /* The short paths take a predefined type once it has been used. */
    MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_INT, MPI_SUM, WORLD);

    CHECK(is_error(MPI_Send(&word, 1, MPI_INT, ranks, 0, WORLD), MPI_ERR_RANK, "MPI_Send: there is no rank"));
    CHECK(is_error(MPI_Send(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD), MPI_ERR_RANK, "no rank"));
    CHECK(is_error(MPI_Send(&word, -1, MPI_INT, 0, 0, WORLD), MPI_ERR_COUNT, "-1"));
    CHECK(is_error(MPI_Send_c(&word, 1LL << 62, MPI_INT, 0, 0, WORLD), MPI_ERR_COUNT, "count"));
    CHECK(is_error(MPI_Send(&word, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD), MPI_ERR_TAG, "tag"));
    CHECK(is_error(MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD), MPI_ERR_BUFFER, "null"));
    CHECK(is_error(MPI_Send(&word, 1, loose, 0, 0, WORLD), MPI_ERR_TYPE, "committed"));
    CHECK(is_error(MPI_Send(&word, 1, MPI_SUM, 0, 0, WORLD), MPI_ERR_TYPE, "no datatype"));
    CHECK(is_error(MPI_Send(&word, 1, MPI_INT, 0, 0, freed), MPI_ERR_COMM, "freed"));
    CHECK(is_error(MPI_Recv(&word, 1, MPI_INT, 0, 0, WORLD, NULL), MPI_ERR_ARG, "status"));
    CHECK(is_error(MPI_Irecv(&word, 1, MPI_INT, 0, 0, WORLD, NULL), MPI_ERR_ARG, "request"));
    CHECK(is_error(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_REQUEST, "no request"));
    CHECK(is_error(MPI_Bcast(&word, 1, MPI_INT, ranks, WORLD), MPI_ERR_ROOT, "no rank"));
    CHECK(is_error(MPI_Allreduce(&word, &word, 1, MPI_INT, MPI_SUM, WORLD), MPI_ERR_BUFFER, "same"));
    CHECK(is_error(MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_FLOAT, MPI_BAND, WORLD), MPI_ERR_OP, "MPI_FLOAT"));
    CHECK(is_error(MPI_Close_port("port"), MPI_ERR_UNSUPPORTED_OPERATION, "MPI_Close_port"));
    CHECK(MPI_Barrier(WORLD) == MPI_SUCCESS);
}

static void *receive_one(void *word) {
    MPI_Recv(word, 1, MPI_INT, 1 - rank, 1, WORLD, MPI_STATUS_IGNORE);
    return NULL;
}

CASE(a_thread_that_waits_holds_no_other_back, MPI_THREAD_MULTIPLE) {
    int words[3] = {0}, total = 0, one = 1;
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) CHECK(pthread_create(&threads[i], NULL, receive_one, &words[i]) == 0);
    for (int round = 0; round < 100; round++) MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < 3; i++) MPI_Send(&total, 1, MPI_INT, 1 - rank, 1, WORLD);
    for (int i = 0; i < 3; i++) CHECK(pthread_join(threads[i], NULL) == 0 && words[i] == 2);
}
