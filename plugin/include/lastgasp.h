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

/* Why the last call that failed on this thread did. The text lasts until the next one fails. */
const char *lastgasp_error(void);

#ifdef __cplusplus
}
#endif

#endif
