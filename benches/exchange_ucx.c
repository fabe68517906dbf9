/* The `send` of exchange.rs, with UCX: 8-byte tagged messages between two workers in one thread.
 *
 *   exchange_ucx COUNT
 *
 * Each receive is made once its message has had time to arrive. Run it under callgrind with
 * --toggle-collect=counted, and divide by COUNT.
 */
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { PAUSE_US = 1000, TAG = 1, WARM_UP = 200 };

struct side {
    ucp_worker_h worker;
    ucp_ep_h other;
};
static struct side sides[2];
static char out[8], in[8];
static const ucp_request_param_t plain;

static void check(ucs_status_t status) {
    if (status != UCS_OK) fprintf(stderr, "exchange_ucx: %s\n", ucs_status_string(status)), exit(1);
}

/* While the two are connecting, each needs the other's progress. */
static void finish(int side, ucs_status_ptr_t request, int is_connecting) {
    if (!UCS_PTR_IS_PTR(request)) {
        check(UCS_PTR_STATUS(request));
        return;
    }
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        ucp_worker_progress(sides[side].worker);
        if (is_connecting) ucp_worker_progress(sides[!side].worker);
    }
    check(status);
    ucp_request_free(request);
}

static void pass(int from, int is_connecting) {
    finish(from, ucp_tag_send_nbx(sides[from].other, out, sizeof out, TAG, &plain), is_connecting);
    usleep(PAUSE_US);
    finish(!from, ucp_tag_recv_nbx(sides[!from].worker, in, sizeof in, TAG, -1, &plain), is_connecting);
}

__attribute__((noinline)) void counted(long count) {
    for (long i = 0; i < count; i++) pass(i % 2, 0);
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: exchange_ucx COUNT\n"), 2;
    ucp_context_h context;
    check(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, NULL, &context));
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    for (int side = 0; side < 2; side++) check(ucp_worker_create(context, &single, &sides[side].worker));
    for (int side = 0; side < 2; side++) {
        ucp_address_t *address;
        size_t length;
        check(ucp_worker_get_address(sides[!side].worker, &address, &length));
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        check(ucp_ep_create(sides[side].worker, &to, &sides[side].other));
    }
    for (int i = 0; i < WARM_UP; i++) pass(i % 2, 1);
    counted(atol(argv[1]));
    return 0;
}
