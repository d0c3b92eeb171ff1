/* A client for fetaltrack's pull endpoint. It requires C99, POSIX sockets or Winsock, and a little-endian machine.
 * docs/prescriptions.md describes the fields. */
#ifndef FETALTRACK_H
#define FETALTRACK_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FT_NEWEST (-1)      /* As an index: return the latest prescription without waiting. */
#define FT_CURRENT_SERIES "" /* As a series name: the series that the daemon is receiving. */
#define FT_SERIES_BYTES 256 /* The size of a series name, including its terminating NUL. */
#define FT_MAX_SLICES 512   /* The maximum number of slices in a plan. */
#define FT_MOST_SLICES FT_MAX_SLICES /* For sequences that were written against the header of release 0.2.0. */

enum ft_state { FT_FRESH, FT_HELD, FT_LATE, FT_EXPIRED, FT_NONE, FT_TIMEOUT, FT_REFUSED };
enum ft_axes { FT_EITHER, FT_LPS, FT_DEVICE };
enum ft_stack_state { FT_WAIT, FT_ACQUIRE, FT_COMPLETE, FT_SPENT };

/* The slice stack in one coordinate system. Unknown values are NaN. */
typedef struct {
    double centre_mm[3], read[3], phase[3], slice[3], navigator_shift_mm[3];
    double now_from_reference[4][4];
} ft_geometry;

/* The reply record, exactly as it is transmitted. */
typedef struct {
    char magic[4];
    uint32_t version;
    uint32_t valid; /* Use the geometry only if this is 1. */
    uint32_t state; /* An enum ft_state. */
    int64_t index; /* The volume in which the geometry was measured. */
    double age_ms, displacement_mm;
    ft_geometry lps, device;
    char series[FT_SERIES_BYTES];
    char cause[32]; /* The stable code for why the prescription is invalid. */
    double sd_mm, sd_deg, within_volume_mm, within_volume_deg;
    int64_t reference_index;
    uint32_t registered, phantom;
    double isocentre_lps_mm[3], thickness_mm;
    uint32_t slice_count, accepted_slices, stack_state;
    int32_t next_slice; /* The index of the slice that ft_next_slice issued, or -1. */
    double next_centre_lps_mm[3], next_centre_device_mm[3];
    float slice_offsets_mm[FT_MAX_SLICES]; /* From the centre along the slice direction, in acquisition order. */
    int64_t slice_id; /* Identifies the issued slice to ft_acknowledge_slice and ft_reject_slice, or is -1. */
    uint32_t stack_index, stack_count; /* The position of the current stack in the plan, and the number of stacks. */
    /* The absolute centre of the next navigator. Use it unless it is NaN, even if `valid` is 0. */
    double navigator_centre_lps_mm[3], navigator_centre_device_mm[3];
} ft_prescription;

/* A slice as a Siemens sequence specifies it. */
typedef struct {
    double position_mm[3], normal[3]; /* The components are sagittal, coronal and transverse. */
    double in_plane_rad;
} ft_siemens_slice;

/* Connects to the dotted IPv4 address `ip` and `port` within `timeout_ms`. Returns a socket, or -1 on failure. */
int ft_connect(const char *ip, uint16_t port, uint32_t timeout_ms);

/* Waits up to `timeout_ms` for the prescription of volume `index` of `series`, and writes the reply to `out`.
 * Returns 0 on success. Returns -1 and sets `out->valid` to 0 if the connection fails or no reply arrives within
 * `timeout_ms` + 250 ms. After a failure, call ft_close and connect again. */
int ft_pull(int socket, const char *series, int64_t index, uint32_t timeout_ms, ft_prescription *out);

/* Like ft_pull, but the reply is valid only if its geometry is complete in the coordinate system `axes`. */
int ft_pull_in(int socket, enum ft_axes axes, const char *series, int64_t index, uint32_t timeout_ms,
               ft_prescription *out);

/* Like ft_pull_in, but also requests the slice to acquire after navigator `index`. The reply is valid only if it
 * contains a slice, and a repeated request gets the same slice. The daemon assumes that a delivered slice is acquired,
 * unless ft_reject_slice is called. */
int ft_next_slice(int socket, enum ft_axes axes, const char *series, int64_t index, uint32_t timeout_ms,
                  ft_prescription *out);

/* Like ft_next_slice, but a slice counts as acquired only after ft_acknowledge_slice. Prefer this function. */
int ft_reserve_slice(int socket, enum ft_axes axes, const char *series, int64_t index, uint32_t timeout_ms,
                     ft_prescription *out);

/* Reports that the slice `slice_id` was acquired, waiting up to `timeout_ms` + 250 ms. Returns 1 if the daemon recorded
 * it, 0 if the daemon does not know the slice, and -1 on failure as ft_pull does. It is safe to repeat the call. */
int ft_acknowledge_slice(int socket, int64_t slice_id, uint32_t timeout_ms);

/* Like ft_acknowledge_slice, but reports that the slice was not acquired or is unusable, so that it is issued again. */
int ft_reject_slice(int socket, int64_t slice_id, uint32_t timeout_ms);

/* Closes a `socket` that ft_connect returned. */
void ft_close(int socket);

/* Converts the slice at `centre_lps_mm`, with the directions of `prescription`, to the Siemens convention.
 * To use this function, link with siemens/siemens.c and -lm. */
ft_siemens_slice ft_siemens(const ft_prescription *prescription, const double centre_lps_mm[3]);

#ifdef __cplusplus
}
#endif
#endif
