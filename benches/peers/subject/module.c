// One of the many libraries that the subject loads and never calls.
int twice(int number) { return 2 * number; }
