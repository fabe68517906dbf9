/* Does 8-byte MPI operations between two ranks, for an instruction counter to watch.
 *
 * usage: mpi_exchange send|window|put COUNT
 *
 * The ranks take turns through shared memory, so nothing is waited for before it has arrived. Run each under callgrind
 * with `--toggle-collect='counted_*'`, add their totals, and divide by COUNT.
 */
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { WINDOW = 64, BYTES = 8 };

static int rank, other;
static char out[BYTES], in[WINDOW][BYTES];
static MPI_Request requests[WINDOW];
static MPI_Status statuses[WINDOW];
static MPI_Win window;
/* How many turns either rank has ended. */
static atomic_long *turns;
static long turn;

static void send(void) { MPI_Send(out, BYTES, MPI_BYTE, other, 1, WORLD); }
static void receive(void) { MPI_Recv(in, BYTES, MPI_BYTE, other, 1, WORLD, statuses); }
static void wait_for_all(void) { MPI_Waitall(WINDOW, requests, statuses); }

static void post_receives(void) {
    for (int i = 0; i < WINDOW; i++) MPI_Irecv(in[i], BYTES, MPI_BYTE, other, 2, WORLD, &requests[i]);
}

static void send_window(void) {
    for (int i = 0; i < WINDOW; i++) MPI_Isend(out, BYTES, MPI_BYTE, other, 2, WORLD, &requests[i]);
    wait_for_all();
}

static void put(void) {
    MPI_Put(out, BYTES, MPI_BYTE, other, 64, BYTES, MPI_BYTE, window);
    MPI_Win_flush(other, window);
}

/* It keeps a frame of its own, by which callgrind knows what to count. */
__attribute__((noinline)) static void counted_step(void (*step)(void)) {
    step();
    __asm__ volatile("");
}

static void take_turn(int whose, void (*step)(void), int is_counted) {
    if (rank == whose) {
        while (atomic_load(turns) != turn) sched_yield();
        is_counted ? counted_step(step) : step();
        atomic_store(turns, turn + 1);
    }
    turn++;
}

static void repeat(const char *kind, long count, int is_counted) {
    if (strcmp(kind, "window") == 0) {
        for (long done = 0; done < count; done += WINDOW) {
            take_turn(1, post_receives, is_counted);
            take_turn(0, send_window, is_counted);
            take_turn(1, wait_for_all, is_counted);
            take_turn(1, send, is_counted);
            take_turn(0, receive, is_counted);
        }
    } else if (strcmp(kind, "put") == 0) {
        for (long done = 0; done < count; done++) take_turn(0, put, is_counted);
    } else {
        for (long done = 0; done < count; done++) {
            take_turn(done % 2, send, is_counted);
            take_turn(1 - done % 2, receive, is_counted);
        }
    }
}

int main(int argc, char **argv) {
    void *own;
    MPI_Aint size;
    int unit;
    if (argc != 3) return 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    other = 1 - rank;
    MPI_Win_allocate_shared(128, 1, MPI_INFO_NULL, WORLD, &own, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &turns);
    MPI_Win_lock_all(0, window);
    /* As many come first, so that tables have grown. */
    repeat(argv[1], atol(argv[2]), 0);
    repeat(argv[1], atol(argv[2]), 1);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
