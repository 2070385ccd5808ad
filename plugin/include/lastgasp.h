/* lastgasp for C and C++. Link with -llastgasp_plugin.
 *
 * Any thread may call these functions; a signal handler may not. Strings are copied, and NULL counts
 * as the empty string. Settings come from the LASTGASP_* environment variables. */

#ifndef LASTGASP_H
#define LASTGASP_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* From now on a crash leaves a report under `dir`, or under the default directory if that is NULL.
 * LASTGASP_DIR wins over both. A second call is harmless. Returns 0, or -1 on failure. */
int lastgasp_init(const char *dir);

/* Reports will show the last value given for each key. */
void lastgasp_annotate(const char *key, const char *value);

/* Reports will show the latest messages, with their times. */
void lastgasp_breadcrumb(const char *message);

/* Writes a full report, and the process lives on. The report's directory is put in `path` as
 * snprintf would put it, so `path` may be NULL. Returns that path's length, or -1 on failure. */
int lastgasp_snapshot(const char *reason, char *path, size_t size);

/* A report on disk. Later versions may add fields at the end. */
struct lastgasp_report {
    const char *path;      /* its directory */
    const char *kind;      /* as in report.json, such as "segfault" */
    const char *message;   /* the cause in plain words */
    const char *signature; /* the same for the same bug */
    const char *time;      /* UTC, in RFC 3339 form */
    const char *head;      /* the first paragraph of the summary, fit for a log */
    int crashed;           /* 0 for a snapshot or a hang */
    int crash_loop;        /* on the newest of three or more crashes in the last 15 minutes, their number; else 0 */
};

/* After lastgasp_init: calls `visit`, oldest first, with each report that no call in any process has
 * given out before. A report and its strings last until `visit` returns. Returns how many there were,
 * or -1 on failure. */
int lastgasp_unseen_reports(void (*visit)(const struct lastgasp_report *report, void *context), void *context);

/* Why the last call that failed on this thread did. The text lasts until the next one fails. */
const char *lastgasp_error(void);

#ifdef __cplusplus
}
#endif

#endif
