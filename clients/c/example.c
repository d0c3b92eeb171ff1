/* Requests one prescription in device coordinates and prints it.
 * cc example.c fetaltrack.c -o example && ./example 127.0.0.1 5558 SERIES INDEX TIMEOUT_MS */
#include <stdio.h>
#include <stdlib.h>

#include "fetaltrack.h"

#define CONNECT_TIMEOUT_MS 1000

int main(int argc, char **argv) {
    if (argc != 6) {
        fprintf(stderr, "usage: %s IP PORT SERIES INDEX TIMEOUT_MS\n", argv[0]);
        return 2;
    }
    const char *series = argv[3];
    int64_t index = atoll(argv[4]);
    uint32_t timeout_ms = (uint32_t)atoi(argv[5]);

    ft_prescription reply;
    int socket = ft_connect(argv[1], (uint16_t)atoi(argv[2]), CONNECT_TIMEOUT_MS);
    if (socket < 0 || ft_pull_in(socket, FT_DEVICE, series, index, timeout_ms, &reply) < 0) {
        fprintf(stderr, "no reply from the daemon\n");
        return 1;
    }
    ft_close(socket);

    const double *centre = reply.device.centre_mm, *normal = reply.device.slice;
    printf("valid %u state %u index %lld centre %f %f %f normal %f %f %f\n", reply.valid, reply.state,
           (long long)reply.index, centre[0], centre[1], centre[2], normal[0], normal[1], normal[2]);
    return 0;
}
