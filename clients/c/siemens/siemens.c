/* Conversion of a slice to the Siemens convention. proto/siemens.py implements the same conversion. */
#include <math.h>

#include "../fetaltrack.h"

static double compute_dot_product(const double *a, const double *b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

/* Returns the axis of the largest component of `normal`. Ties go to transverse first, then to coronal. */
static int find_dominant_axis(const double *normal) {
    int dominant_axis = 2;
    for (int axis = 1; axis >= 0; axis--)
        if (fabs(normal[axis]) > fabs(normal[dominant_axis])) dominant_axis = axis;
    return dominant_axis;
}

ft_siemens_slice ft_siemens(const ft_prescription *prescription, const double centre_lps_mm[3]) {
    const double *slice = prescription->lps.slice, *phase = prescription->lps.phase;
    const int dominant_axis = find_dominant_axis(slice);
    ft_siemens_slice result;
    for (int axis = 0; axis < 3; axis++) {
        result.position_mm[axis] = centre_lps_mm[axis] - prescription->isocentre_lps_mm[axis];
        result.normal[axis] = slice[dominant_axis] < 0 ? -slice[axis] : slice[axis];
    }

    /* The default directions are those at an in-plane rotation of 0. The read direction is normal x phase. */
    const double sag = result.normal[0], cor = result.normal[1], tra = result.normal[2];
    const double default_phase_by_axis[3][3] = {{-cor, sag, 0}, {cor, -sag, 0}, {0, tra, -cor}};
    const double *default_phase = default_phase_by_axis[dominant_axis];
    const double default_read[3] = {cor * default_phase[2] - tra * default_phase[1],
                                    tra * default_phase[0] - sag * default_phase[2],
                                    sag * default_phase[1] - cor * default_phase[0]};
    result.in_plane_rad = atan2(-compute_dot_product(phase, default_read), compute_dot_product(phase, default_phase));
    return result;
}
