/* POSIX's regcomp lacks \d and look-ahead, which published configs use, and a short pattern can
 * make it take any amount of memory. Module names are short, so this tracks every position that a
 * match may have reached as one bit, with no backtracking and no allocation. */
#include "quantization/schemes/pattern.h"

#include <ctype.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

__extension__ typedef unsigned __int128 bits; /* of positions in the name, or of ASCII codes */

enum { MAX_NESTING = 16, MAX_REPEAT = 1000 };

typedef struct match {
    moe_matcher *matcher;
    const char *name, *next; /* `next` is the rest of the pattern */
    int depth;
} match;

static bits bit(size_t index) {
    return index < MOE_MODULE_NAME_BYTES ? (bits)1 << index : 0;
}

static size_t lowest(bits set) {
    const uint64_t low = (uint64_t)set;
    return (size_t)(low ? __builtin_ctzll(low) : 64 + __builtin_ctzll((uint64_t)(set >> 64)));
}

static bits span(unsigned char first, unsigned char last) {
    return first > last || !bit(first) ? 0 : (bit(last) << 1) - bit(first);
}

static bits everywhere(const match *m) {
    return span(0, (unsigned char)strlen(m->name));
}

static bits word_characters(void) {
    return span('0', '9') | span('a', 'z') | span('A', 'Z') | bit('_');
}

static bits fail(match *m) {
    m->matcher->failed = true;
    return 0;
}

static bool running(match *m) {
    m->matcher->failed |= ++m->matcher->steps > MOE_MATCH_STEPS;
    return !m->matcher->failed;
}

static bool take(match *m, const char *text) {
    size_t length = 0;
    while (text[length] && m->next[length] == text[length])
        length++;
    m->next += text[length] ? 0 : length;
    return !text[length];
}

static bits advance(match *m, bits from, bits characters) {
    bits to = 0;
    for (; from && running(m); from &= from - 1) {
        const size_t at = lowest(from);
        if (m->name[at] && characters & bit((unsigned char)m->name[at]))
            to |= bit(at + 1);
    }
    return to;
}

/* A literal or an escape. */
static bits character(match *m) {
    const bits digits = span('0', '9'), word = word_characters();
    const bool escaped = take(m, "\\");
    const unsigned char c = (unsigned char)*m->next;
    if (!c)
        return fail(m);
    m->next++;
    switch (escaped ? c : 0) {
    case 'd': return digits;
    case 'D': return ~digits;
    case 'w': return word;
    case 'W': return ~word;
    case 's': return bit(' ');
    case 'S': return ~bit(' ');
    default: return escaped && c != '_' && word & bit(c) ? fail(m) : bit(c);
    }
}

static bits character_class(match *m) {
    const bool negated = take(m, "^");
    bits members = 0;
    do {
        const bits first = character(m);
        const bits last = m->next[0] == '-' && m->next[1] != ']' && take(m, "-") ? character(m) : 0;
        members |= first && last ? span(lowest(first), lowest(last)) : first;
    } while (running(m) && !take(m, "]"));
    return negated ? ~members : members;
}

static bits alternatives(match *m, bits from);

static bits group(match *m, bits from) {
    if (m->depth == MAX_NESTING)
        return fail(m);
    m->depth++;
    const bits to = alternatives(m, from);
    m->depth--;
    return take(m, ")") ? to : fail(m);
}

static bits look_ahead(match *m, bits from, bool wanted) {
    const char *start = m->next;
    bits to = group(m, 0); /* finds the end, even if there is nowhere to look from */
    for (; from && running(m); from &= from - 1) {
        m->next = start;
        if ((group(m, bit(lowest(from))) != 0) == wanted)
            to |= bit(lowest(from));
    }
    return to;
}

/* The positions that have a word's character on one side only. */
static bits word_boundaries(match *m) {
    const bits after = advance(m, everywhere(m), word_characters());
    return after ^ after >> 1;
}

static bits atom(match *m, bits from) {
    if (take(m, "(?<="))
        return from & group(m, everywhere(m));
    if (take(m, "(?<!"))
        return from & ~group(m, everywhere(m));
    if (take(m, "\\b"))
        return from & word_boundaries(m);
    if (take(m, "\\B"))
        return from & ~word_boundaries(m);
    if (take(m, "(?="))
        return look_ahead(m, from, true);
    if (take(m, "(?!"))
        return look_ahead(m, from, false);
    if (take(m, "(?:") || take(m, "("))
        return group(m, from);
    if (take(m, "^") || take(m, "\\A"))
        return from & bit(0);
    if (take(m, "$") || take(m, "\\Z"))
        return from & bit(strlen(m->name));
    if (strchr("*+?{", *m->next))
        return fail(m);
    return advance(m, from,
                   take(m, ".")   ? ~(bits)0
                   : take(m, "[") ? character_class(m)
                                  : character(m));
}

static long count(match *m, long fallback) {
    char *end = NULL;
    if (*m->next < '0' || *m->next > '9')
        return fallback;
    const long value = strtol(m->next, &end, 10);
    m->matcher->steps += end - m->next;
    m->next = end;
    return value > MAX_REPEAT ? (long)fail(m) : value;
}

static bool quantifier(match *m, long *least, long *most) {
    const char symbol = *m->next;
    if (!symbol || !strchr("*+?{", symbol))
        return false;
    m->next++;
    *least = symbol == '+';
    *most = symbol == '?' ? 1 : LONG_MAX;
    if (symbol == '{') {
        *least = count(m, 0);
        *most = take(m, ",") ? count(m, LONG_MAX) : *least;
        m->matcher->failed |= !take(m, "}");
    }
    take(m, "?"); /* laziness changes which match is found, not whether one is */
    return true;
}

static bits repetition(match *m, bits from) {
    const char *start = m->next;
    long least = 1, most = 1;
    bits frontier = atom(m, from);
    if (!quantifier(m, &least, &most))
        return frontier;
    const char *end = m->next;
    bits to = least ? 0 : from;
    for (long done = 1; done <= most && frontier && running(m); done++) {
        if (done >= least) {
            frontier &= ~to;
            to |= frontier;
        }
        m->next = start;
        frontier = frontier && done < most ? atom(m, frontier) : 0;
    }
    m->next = end;
    return to;
}

static bits alternatives(match *m, bits from) {
    bits to = 0;
    do {
        bits reached = from;
        while (running(m) && *m->next && *m->next != '|' && *m->next != ')')
            reached = repetition(m, reached);
        to |= reached;
    } while (running(m) && take(m, "|"));
    return to;
}

/* Whether the name lacks the regex's first run of literal characters, in a regex that is a plain
 * sequence. That rules out most of a long list at little cost. */
static bool lacks_literal(const char *regex, const char *name) {
    char literal[MOE_MODULE_NAME_BYTES];
    size_t length = 0;
    const char *at = regex + (regex[0] == '.' && regex[1] == '*' ? 2 : regex[0] == '^');
    for (; length + 1 < sizeof literal; at++) {
        if (at[0] == '\\' && at[1] == '.')
            at++;
        else if (!isalnum((unsigned char)*at) && *at != '_')
            break;
        literal[length++] = *at;
    }
    /* A quantifier may make the last character optional. */
    literal[length - (length && *at && strchr("*?{", *at))] = 0;
    return !strstr(name, literal) && !strchr(at, '|');
}

static bool regex_matches(moe_matcher *matcher, const char *regex, const char *name,
                          bool anywhere) {
    match m = {matcher, name, regex, 0};
    if (lacks_literal(regex, name))
        return false;
    const bool matched = alternatives(&m, anywhere ? everywhere(&m) : bit(0)) != 0;
    matcher->failed |= *m.next != 0;
    return matched && !matcher->failed;
}

static bool spans_components(moe_matcher *matcher, const char *glob, const char *name) {
    match m = {matcher, name, glob, 0};
    const size_t length = strlen(name);
    bits dots = 0;
    for (const char *dot = name; (dot = strchr(dot, '.')); dot++)
        dots |= bit((size_t)(dot - name));
    const bits boundaries = bit(0) | dots | dots << 1 | bit(length);
    bits reached = *glob ? boundaries : 0;
    for (; *glob && reached && running(&m); glob++)
        reached = *glob == '*' ? span(lowest(reached), length)
                               : advance(&m, reached, bit((unsigned char)*glob));
    return reached & boundaries && !matcher->failed;
}

static bool glob_matches(const char *glob, const char *name) {
    for (; *glob != '*' && *glob != '?' && *glob != '['; glob++, name++)
        if (!*glob || *glob != *name)
            return *glob == *name;
    return fnmatch(glob, name, FNM_NOESCAPE) == 0;
}

/* A config may list tens of thousands of plain names, so those never reach the slow matchers. */
bool moe_pattern_matches(moe_matcher *matcher, moe_pattern_kind kind, const char *pattern,
                         const char *name) {
    switch (kind) {
    case MOE_EXACT: return strcmp(pattern, name) == 0;
    case MOE_GLOB: return glob_matches(pattern, name);
    case MOE_COMPONENTS:
        return (strchr(pattern, '*') || strstr(name, pattern)) &&
               spans_components(matcher, pattern, name);
    case MOE_REGEX_SEARCH:
        return strpbrk(pattern, "*+?^$()[]{}|\\") ? regex_matches(matcher, pattern, name, true)
                                                  : strstr(name, pattern) != NULL;
    default: return regex_matches(matcher, pattern, name, false);
    }
}
