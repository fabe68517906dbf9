/* One-sided accesses. */
#include <pthread.h>

#include "cases.h"

CASE(a_passive_target_is_served_while_it_computes, MPI_THREAD_SINGLE) {
    static volatile long words[2];
    long one = 1, old = -1;
    MPI_Win window;
    MPI_Win_create((void *)words, sizeof words, sizeof(long), MPI_INFO_NULL, WORLD, &window);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
        MPI_Put(&one, 1, MPI_LONG, 1, 1, 1, MPI_LONG, window);
        MPI_Win_unlock(1, window);
        CHECK(old == 0);
    } else {
        /* It makes no call. The test's deadline ends this loop if nothing else does. */
        while (!words[1]) continue;
        CHECK(words[0] == 1);
    }
    MPI_Win_free(&window);
}

CASE(an_access_reaches_into_several_attached_regions, MPI_THREAD_SINGLE) {
    static int memory[12];
    int values[4] = {1, 2, 3, 4}, old[4], now[4], other = 1 - rank;
    MPI_Aint own[2], theirs[2];
    MPI_Datatype scattered;
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    /* The first block lies in two regions that touch, and the second in one beyond a gap. */
    MPI_Win_attach(window, &memory[0], 2 * sizeof(int));
    MPI_Win_attach(window, &memory[2], 2 * sizeof(int));
    MPI_Win_attach(window, &memory[8], 4 * sizeof(int));
    MPI_Get_address(&memory[1], &own[0]);
    MPI_Get_address(&memory[9], &own[1]);
    MPI_Sendrecv(own, 2, MPI_AINT, other, 0, theirs, 2, MPI_AINT, other, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_create_hindexed_block(2, 2, theirs, MPI_INT, &scattered);
    MPI_Type_commit(&scattered);

    MPI_Win_fence(0, window);
    CHECK(MPI_Put(values, 4, MPI_INT, other, 0, 1, scattered, window) == MPI_SUCCESS);
    MPI_Win_fence(0, window);
    CHECK(MPI_Get_accumulate(values, 4, MPI_INT, old, 4, MPI_INT, other, 0, 1, scattered, MPI_SUM, window) == MPI_SUCCESS);
    MPI_Win_fence(0, window);
    CHECK(MPI_Get(now, 4, MPI_INT, other, 0, 1, scattered, window) == MPI_SUCCESS);
    CHECK(is_error(MPI_Put(values, 4, MPI_INT, other, theirs[0], 4, MPI_INT, window), MPI_ERR_RMA_RANGE, "no region"));
    MPI_Win_fence(0, window);
    for (int i = 0; i < 4; i++) CHECK(old[i] == values[i] && now[i] == 2 * values[i]);
    CHECK(memcmp(memory, (int[12]){[1] = 2, [2] = 4, [9] = 6, [10] = 8}, sizeof memory) == 0);
    MPI_Win_free(&window);
}

static MPI_Win changing;
static MPI_Aint lasting;

static void *read_what_lasts(void *unused) {
    for (int round = 0; round < 300; round++) {
        int value = 0;
        MPI_Get(&value, 1, MPI_INT, 1 - rank, lasting, 1, MPI_INT, changing);
        MPI_Win_flush(1 - rank, changing);
        CHECK(value == 7);
    }
    return unused;
}

/* Each detachment makes the readers forget all regions of the target, the one that they use too. */
CASE(threads_read_one_region_while_others_come_and_go, MPI_THREAD_MULTIPLE) {
    static int kept = 7, passing;
    pthread_t readers[3];
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &changing);
    MPI_Win_attach(changing, &kept, sizeof kept);
    MPI_Get_address(&kept, &lasting);
    MPI_Sendrecv_replace(&lasting, 1, MPI_AINT, 1 - rank, 0, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_lock_all(0, changing);
    for (int i = 0; i < 3; i++) CHECK(pthread_create(&readers[i], NULL, read_what_lasts, NULL) == 0);
    for (int round = 0; round < 100; round++) {
        MPI_Win_attach(changing, &passing, sizeof passing);
        MPI_Barrier(WORLD);
        MPI_Win_detach(changing, &passing);
    }
    for (int i = 0; i < 3; i++) pthread_join(readers[i], NULL);
    MPI_Win_unlock_all(changing);
    MPI_Win_free(&changing);
}

CASE(atomics_of_every_width_lose_no_update, MPI_THREAD_SINGLE) {
    enum { ROUNDS = 40 };
    struct counters {
        long double wide;
        long word;
        unsigned char byte;
    } *counters, one = {1, 1, 1}, old;
    MPI_Win window;
    MPI_Win_allocate(sizeof one, 1, MPI_INFO_NULL, WORLD, &counters, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Aint word = (char *)&one.word - (char *)&one, byte = (char *)&one.byte - (char *)&one;
    CHECK(is_error(MPI_Put(&one, 1, MPI_BYTE, 0, 0, 1, MPI_BYTE, window), MPI_ERR_RMA_SYNC, "no epoch"));
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Accumulate(&one.wide, 1, MPI_LONG_DOUBLE, 0, 0, 1, MPI_LONG_DOUBLE, MPI_SUM, window);
        MPI_Accumulate(&one.word, 1, MPI_LONG, 0, word, 1, MPI_LONG, MPI_SUM, window);
        MPI_Fetch_and_op(&one.word, &old.word, MPI_LONG, 0, word, MPI_SUM, window);
        MPI_Fetch_and_op(&one.byte, &old.byte, MPI_UNSIGNED_CHAR, 0, byte, MPI_SUM, window);
        MPI_Win_flush(0, window);
        CHECK(old.word > 2 * round && old.byte >= round);
    }
    CHECK(is_error(MPI_Put(&one, 1, MPI_BYTE, 0, sizeof one, 1, MPI_BYTE, window), MPI_ERR_RMA_RANGE, "outside"));
    CHECK(is_error(MPI_Get(&old, 1, MPI_BYTE, 0, -1, 1, MPI_BYTE, window), MPI_ERR_DISP, "outside"));
    MPI_Win_unlock_all(window);
    MPI_Win_fence(0, window);
    int total = rank == 0 ? ranks * ROUNDS : 0;
    CHECK(counters->wide == total && counters->word == 2 * total && counters->byte == total);
    MPI_Win_free(&window);
}
