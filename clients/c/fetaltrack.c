/* The implementation of fetaltrack.h. The platform-specific socket and clock functions come first. */
#define _POSIX_C_SOURCE 200809L
#include "fetaltrack.h"

#include <math.h>
#include <string.h>

#ifdef _WIN32
#include <winsock2.h>
#include <ws2tcpip.h>
#define MSG_NOSIGNAL 0
#define SHUT_RDWR SD_BOTH
#define poll WSAPoll
#define close closesocket

static int64_t get_monotonic_ms(void) { return (int64_t)GetTickCount64(); }
static int is_retryable_error(void) { return WSAGetLastError() == WSAEWOULDBLOCK; }

static int create_nonblocking_socket(void) {
    WSADATA winsock_data;
    u_long enabled = 1;
    SOCKET fd = WSAStartup(MAKEWORD(2, 2), &winsock_data) ? INVALID_SOCKET : socket(AF_INET, SOCK_STREAM, 0);
    if (fd != INVALID_SOCKET) ioctlsocket(fd, FIONBIO, &enabled);
    return (int)fd;
}
#else
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static int64_t get_monotonic_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int is_retryable_error(void) { return errno == EINTR || errno == EAGAIN || errno == EINPROGRESS; }

static int create_nonblocking_socket(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd >= 0) fcntl(fd, F_SETFL, O_NONBLOCK);
    return fd;
}
#endif

#define PROTOCOL_VERSION 1
/* The time allowed for the reply to arrive, in addition to the request's timeout. */
#define REPLY_MARGIN_MS 250
/* The maximum timeout of one poll call, which keeps the value within the range of an int. */
#define MAX_POLL_MS 1000

enum pull_action { PULL, NEXT_SLICE, NEXT_SLICE_TO_ACKNOWLEDGE, ACKNOWLEDGE_SLICE, REJECT_SLICE };

/* The request record, exactly as it is transmitted. */
typedef struct {
    char magic[4];
    uint32_t version;
    int64_t index;
    uint32_t timeout_ms;
    uint16_t reply_bytes;
    uint8_t axes, action;
    char series[FT_SERIES_BYTES];
} pull_request;

/* A C99 static assertion: compilation fails if the compiler pads either record. */
typedef char records_have_no_padding[sizeof(pull_request) == 280 && sizeof(ft_prescription) == 3080 ? 1 : -1];

/* Returns 1 when `fd` is ready for the poll `events`, or 0 if `deadline_ms` passes first. */
static int wait_until_ready(int fd, short events, int64_t deadline_ms) {
    struct pollfd descriptor = {fd, events, 0};
    for (int64_t remaining_ms; (remaining_ms = deadline_ms - get_monotonic_ms()) > 0;)
        if (poll(&descriptor, 1, remaining_ms > MAX_POLL_MS ? MAX_POLL_MS : (int)remaining_ms) > 0) return 1;
    return 0;
}

/* Sends (`direction` POLLOUT) or receives (POLLIN) `size` bytes of `buffer`. Returns 1 if done by `deadline_ms`. */
static int transfer_bytes(int fd, short direction, char *buffer, size_t size, int64_t deadline_ms) {
    while (size && wait_until_ready(fd, direction, deadline_ms)) {
        int byte_count = direction == POLLOUT ? (int)send(fd, buffer, (int)size, MSG_NOSIGNAL)
                                              : (int)recv(fd, buffer, (int)size, 0);
        if (byte_count < 0 && is_retryable_error()) continue;
        if (byte_count <= 0) break;
        buffer += byte_count;
        size -= (size_t)byte_count;
    }
    return size == 0;
}

int ft_connect(const char *ip, uint16_t port, uint32_t timeout_ms) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    int enabled = 1, error = 1;
    socklen_t error_size = sizeof error;
    if (inet_pton(AF_INET, ip, &address.sin_addr) != 1) return -1;
    int fd = create_nonblocking_socket();
    if (fd < 0) return -1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, (char *)&enabled, sizeof enabled);
    int is_connecting = connect(fd, (struct sockaddr *)&address, sizeof address) == 0 || is_retryable_error();
    if (is_connecting && wait_until_ready(fd, POLLOUT, get_monotonic_ms() + timeout_ms))
        getsockopt(fd, SOL_SOCKET, SO_ERROR, (char *)&error, &error_size);
    if (error) close(fd);
    return error ? -1 : fd;
}

void ft_close(int socket) { close(socket); }

/* Returns 1 if `reply` has the expected magic and version, and the same series as `request`. */
static int is_matching_reply(const ft_prescription *reply, const pull_request *request) {
    return memcmp(reply->magic, "FTRP", 4) == 0 && reply->version == PROTOCOL_VERSION &&
           memcmp(reply->series, request->series, FT_SERIES_BYTES) == 0;
}

/* Sends one request and reads its reply into `out`. Returns 0 on success, and -1 on failure. */
static int send_request(int socket, enum ft_axes axes, enum pull_action action, const char *series, int64_t index,
                        uint32_t timeout_ms, ft_prescription *out) {
    pull_request request = {
        {'F', 'T', 'R', 'Q'}, PROTOCOL_VERSION, index, timeout_ms, sizeof *out, (uint8_t)axes, (uint8_t)action, {0}};
    int64_t deadline_ms = get_monotonic_ms() + timeout_ms + REPLY_MARGIN_MS;
    if (strlen(series) < FT_SERIES_BYTES) {
        strcpy(request.series, series);
        if (transfer_bytes(socket, POLLOUT, (char *)&request, sizeof request, deadline_ms) &&
            transfer_bytes(socket, POLLIN, (char *)out, sizeof *out, deadline_ms) && is_matching_reply(out, &request))
            return 0;
    }
    /* Shut the connection down, so that a late reply cannot be mistaken for the reply to the next request. */
    shutdown(socket, SHUT_RDWR);
    memset(out, 0, sizeof *out);
    out->state = FT_NONE;
    for (int axis = 0; axis < 3; axis++)
        out->navigator_centre_lps_mm[axis] = out->navigator_centre_device_mm[axis] = NAN;
    return -1;
}

int ft_pull(int socket, const char *series, int64_t index, uint32_t timeout_ms, ft_prescription *out) {
    return send_request(socket, FT_EITHER, PULL, series, index, timeout_ms, out);
}

int ft_pull_in(int socket, enum ft_axes axes, const char *series, int64_t index, uint32_t timeout_ms,
               ft_prescription *out) {
    return send_request(socket, axes, PULL, series, index, timeout_ms, out);
}

int ft_next_slice(int socket, enum ft_axes axes, const char *series, int64_t index, uint32_t timeout_ms,
                  ft_prescription *out) {
    return send_request(socket, axes, NEXT_SLICE, series, index, timeout_ms, out);
}

int ft_reserve_slice(int socket, enum ft_axes axes, const char *series, int64_t index, uint32_t timeout_ms,
                     ft_prescription *out) {
    return send_request(socket, axes, NEXT_SLICE_TO_ACKNOWLEDGE, series, index, timeout_ms, out);
}

/* Sends the acknowledgement or rejection `action` for `slice_id`. The result is that of ft_acknowledge_slice. */
static int send_confirmation(int socket, enum pull_action action, int64_t slice_id, uint32_t timeout_ms) {
    ft_prescription reply;
    if (send_request(socket, FT_EITHER, action, FT_CURRENT_SERIES, slice_id, timeout_ms, &reply) < 0) return -1;
    return (int)reply.valid;
}

int ft_acknowledge_slice(int socket, int64_t slice_id, uint32_t timeout_ms) {
    return send_confirmation(socket, ACKNOWLEDGE_SLICE, slice_id, timeout_ms);
}

int ft_reject_slice(int socket, int64_t slice_id, uint32_t timeout_ms) {
    return send_confirmation(socket, REJECT_SLICE, slice_id, timeout_ms);
}
