/* Prints the median nanoseconds of a round trip, which includes the model NIC and the peer's
 * kernel, and the KiB that the process then has in memory. usage: round-trip tcp|udp TRIPS */
#include "flow.h"

#include <stdio.h>

static int compare(const void *left, const void *right) {
    return *(const int *)left - *(const int *)right;
}

static long resident_kib(void) {
    char line[256];
    long total = 0, kib;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        if (sscanf(line, "VmRSS: %ld", &kib) == 1 || sscanf(line, "HugetlbPages: %ld", &kib) == 1)
            total += kib;
    return total;
}

int main(int count, char **arguments) {
    int trips = count == 3 ? atoi(arguments[2]) : 0;
    int *times = trips > 0 ? calloc(trips, sizeof *times) : NULL;
    if (!times)
        errx(2, "usage: round-trip tcp|udp TRIPS");
    borrow_flow(arguments[1]);
    for (int trip = 0; trip < trips; trip++) {
        double start = seconds();
        exchange();
        times[trip] = (seconds() - start) * 1e9;
    }
    qsort(times, trips, sizeof *times, compare);
    printf("%d %ld\n", times[trips / 2], resident_kib());
}
