/* cmocka, with the headers that it needs first, and assertions on moekit's failures. */
#ifndef MOE_TESTS_SUPPORT_UNIT_H
#define MOE_TESTS_SUPPORT_UNIT_H

#include "core/numbers.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define ASSERT_OK(call)                                                                            \
    do {                                                                                           \
        if ((call) != MOE_OK)                                                                      \
            fail_msg("%s: %s", #call, moe_last_error());                                           \
    } while (0)

/* The call fails with this status, and with a sentence that holds `words`. */
#define ASSERT_REFUSED(call, status, words)                                                        \
    do {                                                                                           \
        const moe_status refusal = (call);                                                         \
        if (refusal != (status) || !strstr(moe_last_error(), (words)))                             \
            fail_msg("%s gave status %d (%s), not %d (%s)", #call, refusal,                        \
                     refusal ? moe_last_error() : "ok", (status), (words));                        \
    } while (0)

#endif
