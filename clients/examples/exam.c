/* Acquires every stack of the daemon's plan, such as the three orthogonal stacks of exam.toml, with prospective motion
 * correction. It knows no series name, acknowledges each slice, and reconnects if a request fails.
 *
 * cc exam.c ../c/fetaltrack.c ../c/siemens/siemens.c -lm -o exam && ./exam 127.0.0.1 5558 [FIRST_INDEX]
 *
 * FIRST_INDEX is the index that the scanner gives to the first navigator. The default is 0. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../c/fetaltrack.h"

#define MAX_NAVIGATORS 600
#define MAX_ATTEMPTS 2
#define CONNECT_TIMEOUT_MS 1000
/* A real sequence sets this to the time between the end of the navigator and the slice. */
#define REPLY_TIMEOUT_MS 30000

typedef struct {
    const char *ip;
    uint16_t port;
    int socket; /* -1 while there is no connection. */
} daemon_connection;

/* A real sequence plays out the navigator here, at `centre_lps_mm` or, while that is NaN, at its initial position. */
static void acquire_navigator(int index, const double centre_lps_mm[3]) {
    printf("navigator %d %f %f %f\n", index, centre_lps_mm[0], centre_lps_mm[1], centre_lps_mm[2]);
    fflush(stdout);
}

/* A real sequence plays out one HASTE slice here. This one waits for a line, or the end, of its standard input. */
static void acquire_slice(uint32_t stack_index, ft_siemens_slice slice) {
    const double *position = slice.position_mm, *normal = slice.normal;
    printf("slice %u %f %f %f %f %f %f %f\n", stack_index, position[0], position[1], position[2], normal[0], normal[1],
           normal[2], slice.in_plane_rad);
    fflush(stdout);
    for (int character = 0; character != '\n' && character != EOF;) character = getchar();
}

/* Returns the socket of `daemon`, connecting first if necessary, or -1 on failure. */
static int get_socket(daemon_connection *daemon) {
    if (daemon->socket < 0) daemon->socket = ft_connect(daemon->ip, daemon->port, CONNECT_TIMEOUT_MS);
    return daemon->socket;
}

static void close_connection(daemon_connection *daemon) {
    if (daemon->socket >= 0) ft_close(daemon->socket);
    daemon->socket = -1;
}

/* Requests the slice after navigator `index`. Returns 1 if `reply` was received. A retry gets the same slice. */
static int request_slice(daemon_connection *daemon, int index, ft_prescription *reply) {
    for (int attempt = 0; attempt < MAX_ATTEMPTS && get_socket(daemon) >= 0; attempt++) {
        if (ft_reserve_slice(daemon->socket, FT_DEVICE, FT_CURRENT_SERIES, index, REPLY_TIMEOUT_MS, reply) == 0)
            return 1;
        close_connection(daemon);
    }
    return 0;
}

/* Reports that the slice `slice_id` was acquired. If that fails, the daemon issues the slice again later. */
static void acknowledge_slice(daemon_connection *daemon, int64_t slice_id) {
    for (int attempt = 0; attempt < MAX_ATTEMPTS && get_socket(daemon) >= 0; attempt++) {
        if (ft_acknowledge_slice(daemon->socket, slice_id, REPLY_TIMEOUT_MS) >= 0) return;
        close_connection(daemon);
    }
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) {
        fprintf(stderr, "usage: %s IP PORT [FIRST_INDEX]\n", argv[0]);
        return 2;
    }
    daemon_connection daemon = {argv[1], (uint16_t)atoi(argv[2]), -1};
    int first_index = argc == 4 ? atoi(argv[3]) : 0;
    double navigator_centre_mm[3] = {NAN, NAN, NAN};
    ft_prescription reply = {0};

    /* The loop ends after the last stack: at FT_COMPLETE, or at FT_SPENT if a stack reached its reacquisition limit. */
    for (int index = first_index; index < first_index + MAX_NAVIGATORS && reply.stack_state < FT_COMPLETE; index++) {
        acquire_navigator(index, navigator_centre_mm);
        if (!request_slice(&daemon, index, &reply)) {
            fprintf(stderr, "no reply from the daemon at %s:%s\n", argv[1], argv[2]);
            return 1;
        }
        if (!isnan(reply.navigator_centre_lps_mm[0]))
            memcpy(navigator_centre_mm, reply.navigator_centre_lps_mm, sizeof navigator_centre_mm);
        if (reply.valid) {
            acquire_slice(reply.stack_index, ft_siemens(&reply, reply.next_centre_lps_mm));
            acknowledge_slice(&daemon, reply.slice_id);
        } else if (reply.cause[0]) {
            fprintf(stderr, "no slice after navigator %d: %s\n", index, reply.cause);
            if (strcmp(reply.cause, "index_mismatch") == 0) break;
        }
    }
    close_connection(&daemon);
    printf("%s: %u stacks\n", reply.stack_state == FT_COMPLETE ? "complete" : "incomplete", reply.stack_count);
    return reply.stack_state != FT_COMPLETE;
}
