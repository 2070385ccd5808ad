/* A C NIF that knows nothing of lastgasp. */

#include <erl_nif.h>

static ERL_NIF_TERM store(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    *(volatile int *)24 = count;
    return arguments[0];
}

static ErlNifFunc functions[] = {{"store", 1, store, 0}};

ERL_NIF_INIT(faulty, functions, NULL, NULL, NULL, NULL)
