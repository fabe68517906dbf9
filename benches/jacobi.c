/* examples/jacobi.rs in MPI, for comparison.
 *
 *   mpicc -O3 benches/jacobi.c -o jacobi && mpirun -n 4 ./jacobi [SIZE [STEPS]]
 */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Some rows and columns of the grid, inside a frame of boundary or halo. */
struct block {
    int height, width;
    double *old, *new;
    /* The largest change in each column. A single maximum would keep the loop from being vectorised. */
    double *change;
};

static size_t at(const struct block *b, int row, int column) {
    return (size_t)row * (b->width + 2) + column;
}

static double *zeros(size_t count) {
    double *values = calloc(count, sizeof *values);
    if (!values) {
        perror("jacobi");
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return values;
}

static struct block make_block(int top, int left, int height, int width) {
    size_t points = (size_t)(height + 2) * (width + 2);
    struct block b = {height, width, zeros(points), zeros(points), zeros(width + 2)};
    for (int i = 0; i < height + 2; i++)
        for (int j = 0; j < width + 2; j++)
            b.old[at(&b, i, j)] = b.new[at(&b, i, j)] = (31 * (top + i) + 17 * (left + j)) % 101;
    return b;
}

/* Ends a step, and returns its largest change. */
static double advance(struct block *b) {
    double *spare = b->old, largest = 0;
    b->old = b->new;
    b->new = spare;
    for (int j = 0; j < b->width + 2; j++) {
        largest = b->change[j] > largest ? b->change[j] : largest;
        b->change[j] = 0;
    }
    return largest;
}

static void relax_row(const double *restrict old, double *restrict new, double *restrict change,
                      long stride, long len) {
    for (long j = 0; j < len; j++) {
        new[j] = 0.25 * ((old[j - stride] + old[j + stride]) + (old[j - 1] + old[j + 1]));
        double moved = fabs(new[j] - old[j]);
        change[j] = moved > change[j] ? moved : change[j];
    }
}

/* Sets each point of rows [top, bottom) and columns [left, right) to the mean of its neighbours. */
static void relax(struct block *b, int top, int bottom, int left, int right) {
    for (int i = top; i < bottom; i++)
        relax_row(b->old + at(b, i, left), b->new + at(b, i, left), b->change + left, b->width + 2,
                  right - left);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int size = argc > 1 ? atoi(argv[1]) : 256, steps = argc > 2 ? atoi(argv[2]) : 100;
    int rank, ranks, tall = 1;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    /* The ranks form a grid too, as square as possible and no taller than it is wide. */
    for (int n = 1; n * n <= ranks; n++)
        if (ranks % n == 0) tall = n;
    int wide = ranks / tall, y = rank / wide, x = rank % wide;
    if (size < wide || steps < 1) {
        fprintf(stderr, "it needs a size of at least %d, and at least one step\n", wide);
        MPI_Finalize();
        return 1;
    }
    int top = size * y / tall, h = size * (y + 1) / tall - top;
    int left = size * x / wide, w = size * (x + 1) / wide - left;
    struct block b = make_block(top, left, h, w);

    MPI_Datatype column;
    MPI_Type_vector(h, 1, w + 2, MPI_DOUBLE, &column);
    MPI_Type_commit(&column);
    struct {
        int peer, count;
        MPI_Datatype type;
        size_t edge, halo;
    } sides[4] = {
        {y > 0 ? rank - wide : MPI_PROC_NULL, w, MPI_DOUBLE, at(&b, 1, 1), at(&b, 0, 1)},
        {y + 1 < tall ? rank + wide : MPI_PROC_NULL, w, MPI_DOUBLE, at(&b, h, 1), at(&b, h + 1, 1)},
        {x > 0 ? rank - 1 : MPI_PROC_NULL, 1, column, at(&b, 1, 1), at(&b, 1, 0)},
        {x + 1 < wide ? rank + 1 : MPI_PROC_NULL, 1, column, at(&b, 1, w), at(&b, 1, w + 1)},
    };

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime(), residual = 0;
    for (int step = 0; step < steps; step++) {
        MPI_Request requests[8];
        for (int s = 0; s < 4; s++)
            MPI_Irecv(b.old + sides[s].halo, sides[s].count, sides[s].type, sides[s].peer, 0,
                      MPI_COMM_WORLD, &requests[s]);
        for (int s = 0; s < 4; s++)
            MPI_Isend(b.old + sides[s].edge, sides[s].count, sides[s].type, sides[s].peer, 0,
                      MPI_COMM_WORLD, &requests[4 + s]);
        relax(&b, 2, h, 2, w);
        MPI_Waitall(8, requests, MPI_STATUSES_IGNORE);
        relax(&b, 1, 2, 1, w + 1);
        relax(&b, h, h + 1, 1, w + 1);
        relax(&b, 2, h, 1, 2);
        relax(&b, 2, h, w, w + 1);
        residual = advance(&b);
        MPI_Allreduce(MPI_IN_PLACE, &residual, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
    double micros = (MPI_Wtime() - start) * 1e6 / steps;

    /* Each rank solves the whole grid alone, and compares its own block. */
    struct block whole = make_block(0, 0, size, size);
    double expected = 0;
    for (int step = 0; step < steps; step++) {
        relax(&whole, 1, size + 1, 1, size + 1);
        expected = advance(&whole);
    }
    long wrong = 0;
    for (int i = 1; i <= h; i++)
        for (int j = 1; j <= w; j++)
            wrong += memcmp(&b.old[at(&b, i, j)], &whole.old[at(&whole, top + i, left + j)],
                            sizeof(double)) != 0;
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    int failed = wrong > 0 || residual != expected;
    if (failed)
        fprintf(stderr, "%ld wrong points; residual %.17g for %.17g\n", wrong, residual, expected);
    else if (rank == 0)
        printf("%dx%d points, %dx%d ranks, %d steps: residual %.9f, %.3f us per step\n", size, size,
               tall, wide, steps, residual, micros);
    MPI_Type_free(&column);
    MPI_Finalize();
    return failed;
}
