/* Acquires a complete HASTE stack with prospective motion correction. A bridge sends the navigators to the daemon.
 * cc haste.c ../c/fetaltrack.c ../c/siemens/siemens.c -lm -o haste && ./haste 127.0.0.1 5558 SERIES */
#include <stdio.h>
#include <stdlib.h>

#include "../c/fetaltrack.h"

#define MAX_NAVIGATORS 200
#define CONNECT_TIMEOUT_MS 1000
#define PRESCRIPTION_TIMEOUT_MS 10000

/* A real sequence plays out the navigator here. */
static void acquire_navigator(int index) {
    printf("navigator %d\n", index);
    fflush(stdout);
}

/* A real sequence plays out one HASTE slice here. */
static void acquire_slice(ft_siemens_slice slice) {
    const double *position = slice.position_mm, *normal = slice.normal;
    printf("slice %f %f %f %f %f %f %f\n", position[0], position[1], position[2], normal[0], normal[1], normal[2],
           slice.in_plane_rad);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s IP PORT SERIES\n", argv[0]);
        return 2;
    }
    const char *series = argv[3];
    ft_prescription reply = {0};
    int socket = ft_connect(argv[1], (uint16_t)atoi(argv[2]), CONNECT_TIMEOUT_MS);

    /* The loop ends at FT_COMPLETE, or at FT_SPENT when the reacquisition limit is reached. */
    for (int index = 0; index < MAX_NAVIGATORS && reply.stack_state < FT_COMPLETE; index++) {
        acquire_navigator(index);
        if (socket < 0 || ft_next_slice(socket, FT_DEVICE, series, index, PRESCRIPTION_TIMEOUT_MS, &reply) < 0) {
            fprintf(stderr, "no reply from the daemon\n");
            return 1;
        }
        if (reply.valid) acquire_slice(ft_siemens(&reply, reply.next_centre_lps_mm));
        else if (reply.cause[0]) fprintf(stderr, "no slice after navigator %d: %s\n", index, reply.cause);
    }
    ft_close(socket);
    printf("accepted %u of %u\n", reply.accepted_slices, reply.slice_count);
    return reply.stack_state != FT_COMPLETE;
}
