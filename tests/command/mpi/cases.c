/* Runs the case that its argument names. */
#include "cases.h"

enum { MOST_CASES = 64 };

static struct {
    const char *name;
    int threading;
    void (*body)(void);
} cases[MOST_CASES];
static int case_count;

int rank, ranks;

void add_case(const char *name, int threading, void (*body)(void)) {
    CHECK(case_count < MOST_CASES);
    cases[case_count].name = name;
    cases[case_count].threading = threading;
    cases[case_count++].body = body;
}

int is_error(int code, int class, const char *words) {
    char text[MPI_MAX_ERROR_STRING];
    int found, length;
    MPI_Error_class(code, &found);
    MPI_Error_string(code, text, &length);
    if (found == class && strstr(text, words)) return 1;
    fprintf(stderr, "the class is %d, and the message: %s\n", found, text);
    return 0;
}

int main(int argc, char **argv) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length, provided, chosen = 0;
    MPI_Get_library_version(version, &length);
    CHECK(strstr(version, "matchwire") && argc == 2);
    while (strcmp(cases[chosen].name, argv[1]) != 0) CHECK(++chosen < case_count);

    MPI_Init_thread(&argc, &argv, cases[chosen].threading, &provided);
    CHECK(provided == cases[chosen].threading);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    cases[chosen].body();
    MPI_Finalize();
    puts("passed");
}
