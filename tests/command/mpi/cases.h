/* What the cases share. Each runs on every rank, between MPI_Init_thread and MPI_Finalize. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

/* Defines a case, and has it added to the list before main runs. */
#define CASE(name, threading)                                                                    \
    static void name(void);                                                                      \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, threading, name); } \
    static void name(void)

extern int rank, ranks;

void add_case(const char *name, int threading, void (*body)(void));

/* Whether an error code has this class, and these words in its message. */
int is_error(int code, int class, const char *words);
