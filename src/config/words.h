/* Lists of alternative names, written as "this|that". */
#ifndef MOE_CONFIG_WORDS_H
#define MOE_CONFIG_WORDS_H

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { MOE_WORD_BYTES = 48 };

/* for (moe_words w = {.rest = list}; moe_next_word(&w);) visits each w.word. NULL is empty. */
typedef struct moe_words {
    const char *rest;
    char word[MOE_WORD_BYTES];
} moe_words;

static inline bool moe_next_word(moe_words *words) {
    if (!words->rest)
        return false;
    const size_t length = strcspn(words->rest, "|");
    const size_t kept = length < sizeof words->word ? length : sizeof words->word - 1;
    memcpy(words->word, words->rest, kept);
    words->word[kept] = 0;
    words->rest = words->rest[length] ? words->rest + length + 1 : NULL;
    return true;
}

/* The position of `word` in `list`, in any letter case; -1 if it is not there. */
static inline int moe_word_index(const char *list, const char *word) {
    int index = 0;
    for (moe_words w = {.rest = list}; moe_next_word(&w); index++)
        if (strcasecmp(w.word, word) == 0)
            return index;
    return -1;
}

static inline bool moe_is_one_of(const char *list, const char *word) {
    return moe_word_index(list, word) >= 0;
}

/* What follows the first of `prefixes` that `text` starts with; NULL if there is none. */
static inline const char *moe_after(const char *text, const char *prefixes) {
    for (moe_words w = {.rest = prefixes}; moe_next_word(&w);)
        if (strncmp(text, w.word, strlen(w.word)) == 0)
            return text + strlen(w.word);
    return NULL;
}

static inline bool moe_ends_with(const char *text, const char *suffixes) {
    const size_t length = strlen(text);
    for (moe_words w = {.rest = suffixes}; moe_next_word(&w);)
        if (length >= strlen(w.word) && strcmp(text + length - strlen(w.word), w.word) == 0)
            return true;
    return false;
}

#endif
