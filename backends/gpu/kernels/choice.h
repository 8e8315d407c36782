/* One of the experts that a token uses. A *pair* is a token and one of its choices. */
typedef struct {
    int expert;
    float weight; /* 0 for none */
} Choice;
