/* The method of `matchwire bench`, written against MPI so that any MPI library can be measured with it.
 *
 *   mpi_bench TEST ARG [rewrite]   prints {"test":..., "arg":..., "ranks":..., "value":..., "unit":...}
 *
 * A value is the median of BATCHES timed batches; a batch runs for about BATCH_SECONDS.
 * Send and receive buffers are distinct, page-aligned heap memory. With `rewrite`, a sender
 * overwrites its send buffer before each operation or window, inside the timed loop.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 15, WINDOW = 64, DATA_TAG = 1, ACK_TAG = 2, IDLE_TAG = 100, BLOCK = 8 };
static const double BATCH_SECONDS = 0.01;
#define WORLD MPI_COMM_WORLD

static int rank, ranks, bytes, rewrites;
static long arg;
static char *out, *in;
static MPI_Win win;
static MPI_Datatype strided;

/* Eight of any of these bytes make an ordinary double, which is as fast to sum as any. */
static void rewrite(size_t length) {
    static unsigned step;
    memset(out, 0x20 + ++step % 0x20, length);
}

static void ping_pong(void) {
    if (rank == 0) MPI_Send(out, bytes, MPI_BYTE, 1, DATA_TAG, WORLD);
    MPI_Recv(in, bytes, MPI_BYTE, 1 - rank, DATA_TAG, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, bytes, MPI_BYTE, 0, DATA_TAG, WORLD);
}

/* WINDOW messages in flight, then one acknowledgement. */
static void stream(void) {
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) MPI_Isend(out, bytes, MPI_BYTE, 1, DATA_TAG, WORLD, &requests[i]);
        else MPI_Irecv(in + (size_t)i * bytes, bytes, MPI_BYTE, 0, DATA_TAG, WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, statuses);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, ACK_TAG, WORLD, MPI_STATUS_IGNORE);
    else MPI_Send(NULL, 0, MPI_BYTE, 0, ACK_TAG, WORLD);
}

static void put(void) {
    if (rank) return;
    MPI_Put(out, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, win);
    MPI_Win_flush(1, win);
}

static void get(void) {
    if (rank) return;
    MPI_Get(in, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, win);
    MPI_Win_flush(1, win);
}

static void fetch_add(void) {
    if (rank) return;
    MPI_Fetch_and_op(out, in, MPI_UINT64_T, 1, 0, MPI_SUM, win);
    MPI_Win_flush(1, win);
}

/* Contiguous doubles summed into every other run of BLOCK doubles at the target. */
static void acc_strided(void) {
    if (rank) return;
    MPI_Accumulate(out, bytes / 8, MPI_DOUBLE, 1, 0, 1, strided, MPI_SUM, win);
    MPI_Win_flush(1, win);
}

static void barrier(void) { MPI_Barrier(WORLD); }
static void allreduce(void) { MPI_Allreduce(out, in, bytes / 8, MPI_DOUBLE, MPI_SUM, WORLD); }
static void alltoall(void) { MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, WORLD); }

/* These are steps of their own, so that the plain ones test no flag. */
static void rewriting_ping_pong(void) {
    if (rank == 1) MPI_Recv(in, bytes, MPI_BYTE, 0, DATA_TAG, WORLD, MPI_STATUS_IGNORE);
    rewrite(bytes);
    MPI_Send(out, bytes, MPI_BYTE, 1 - rank, DATA_TAG, WORLD);
    if (rank == 0) MPI_Recv(in, bytes, MPI_BYTE, 1, DATA_TAG, WORLD, MPI_STATUS_IGNORE);
}

#define REWRITING(step, writes, length) \
    static void rewriting_##step(void) { \
        if (writes) rewrite(length);     \
        step();                          \
    }
REWRITING(stream, rank == 0, bytes)
REWRITING(put, rank == 0, bytes)
REWRITING(acc_strided, rank == 0, bytes)
REWRITING(allreduce, 1, bytes)
REWRITING(alltoall, 1, (size_t)bytes * ranks)
#define STEP(step) (rewrites ? rewriting_##step : step)

static double timed(void (*step)(void), long steps) {
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < steps; i++) step();
    double seconds = MPI_Wtime() - start;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double seconds_per(void (*step)(void)) {
    long steps = 1;
    timed(step, steps);
    while (timed(step, steps) < BATCH_SECONDS) steps *= 2;
    double batches[BATCHES];
    for (int i = 0; i < BATCHES; i++) batches[i] = timed(step, steps) / steps;
    qsort(batches, BATCHES, sizeof *batches, ascending);
    return batches[BATCHES / 2];
}

/* Ping-pong behind `arg` receives that never match, each with a tag of its own. */
static double behind_posted(int source) {
    MPI_Request *idle = malloc(arg * sizeof *idle);
    for (long i = 0; i < arg; i++) MPI_Irecv(NULL, 0, MPI_BYTE, source, IDLE_TAG + i, WORLD, &idle[i]);
    double seconds = seconds_per(STEP(ping_pong));
    for (long i = 0; i < arg; i++) {
        MPI_Cancel(&idle[i]);
        MPI_Wait(&idle[i], MPI_STATUS_IGNORE);
    }
    free(idle);
    return seconds;
}

/* Ping-pong behind `arg` messages that arrived and were not received, each with a tag of its own. */
static double behind_unexpected(void) {
    for (long i = 0; i < arg; i++) MPI_Send(NULL, 0, MPI_BYTE, 1 - rank, IDLE_TAG + i, WORLD);
    double seconds = seconds_per(STEP(ping_pong));
    for (long i = 0; i < arg; i++) MPI_Recv(NULL, 0, MPI_BYTE, 1 - rank, IDLE_TAG + i, WORLD, MPI_STATUS_IGNORE);
    return seconds;
}

/* Rank 0 posts its receive, says so, computes, and waits. Rank 1 sends when it is told. */
static double computing;
static void receive_while_computing(void) {
    if (rank == 1) {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, ACK_TAG, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(out, bytes, MPI_BYTE, 0, DATA_TAG, WORLD);
        return;
    }
    MPI_Request request;
    MPI_Irecv(in, bytes, MPI_BYTE, 1, DATA_TAG, WORLD, &request);
    MPI_Send(NULL, 0, MPI_BYTE, 1, ACK_TAG, WORLD);
    for (double start = MPI_Wtime(); MPI_Wtime() - start < computing;) {}
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* The share of the transfer that is hidden behind four times as much computing, with a sink from MPI_Alloc_mem. */
static double overlap(void) {
    MPI_Alloc_mem(bytes, MPI_INFO_NULL, &in);
    memset(in, 0x3f, bytes);
    double alone = seconds_per(receive_while_computing);
    computing = 4 * alone;
    double hidden = 1 - (seconds_per(receive_while_computing) - computing) / alone;
    return hidden < 0 ? 0 : hidden;
}

static double on_window(void (*step)(void)) {
    void *base;
    MPI_Win_allocate(2 * (MPI_Aint)bytes, 1, MPI_INFO_NULL, WORLD, &base, &win);
    memset(base, 0, 2 * (size_t)bytes);
    MPI_Type_vector(bytes / 8 / BLOCK, BLOCK, 2 * BLOCK, MPI_DOUBLE, &strided);
    MPI_Type_commit(&strided);
    MPI_Win_lock_all(0, win);
    double seconds = seconds_per(step);
    MPI_Win_unlock_all(win);
    MPI_Type_free(&strided);
    MPI_Win_free(&win);
    return seconds;
}

static char *buffer(size_t length) {
    char *memory = aligned_alloc(4096, (length / 4096 + 1) * 4096);
    memset(memory, 0x3f, length);
    return memory;
}

int main(int argc, char **argv) {
    rewrites = argc == 4 && strcmp(argv[3], "rewrite") == 0;
    if (argc != 3 + rewrites) return fprintf(stderr, "usage: mpi_bench TEST ARG [rewrite]\n"), 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    const char *test = argv[1], *unit = "ns";
#define IS(name) (strcmp(test, name) == 0)
    arg = atol(argv[2]);
    bytes = IS("posted") || IS("posted-any") || IS("unexpected") ? 8 : (int)arg;
    out = buffer((size_t)bytes * ranks);
    in = buffer((size_t)bytes * (IS("rate") || IS("bandwidth") ? WINDOW : ranks));

    double value;
    if (IS("latency")) value = seconds_per(STEP(ping_pong)) / 2 * 1e9;
    else if (IS("rate")) value = WINDOW / seconds_per(STEP(stream)) / 1e6, unit = "Mmsg/s";
    else if (IS("bandwidth")) value = (double)WINDOW * bytes / seconds_per(STEP(stream)) / 1e9, unit = "GB/s";
    else if (IS("overlap")) value = 100 * overlap(), unit = "%";
    else if (IS("posted")) value = behind_posted(1 - rank) / 2 * 1e9;
    else if (IS("posted-any")) value = behind_posted(MPI_ANY_SOURCE) / 2 * 1e9;
    else if (IS("unexpected")) value = behind_unexpected() / 2 * 1e9;
    else if (IS("put")) value = on_window(STEP(put)) * 1e9;
    else if (IS("get")) value = on_window(get) * 1e9;
    else if (IS("fetch-add")) value = on_window(fetch_add) * 1e9;
    else if (IS("acc-strided")) value = on_window(STEP(acc_strided)) * 1e9;
    else if (IS("barrier")) value = seconds_per(barrier) * 1e9;
    else if (IS("allreduce")) value = seconds_per(STEP(allreduce)) * 1e9;
    else if (IS("alltoall")) value = seconds_per(STEP(alltoall)) * 1e9;
    else return fprintf(stderr, "mpi_bench: no test named %s\n", test), MPI_Abort(WORLD, 2);

    if (rank == 0)
        printf("{\"test\":\"%s\",\"arg\":%ld,\"ranks\":%d,\"value\":%.4f,\"unit\":\"%s\"}\n", test, arg, ranks, value, unit);
    return MPI_Finalize();
}
