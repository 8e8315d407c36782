# Builds the C tests with the sources, and runs them. Use it from the project's root.
OUT ?= build/c
# One that has the gguf package.
PYTHON ?= python3
OPTIMISE ?= -O1
SANITIZE ?= -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS = -std=c11 -D_GNU_SOURCE -DPT_VNNI_BY_AVX512 $(OPTIMISE) -g1 -ffp-contract=off -pthread -Icsrc \
        -Wall -Wextra -Wshadow -Werror $(SANITIZE)
OBJECTS = $(patsubst %.c,$(OUT)/%.o,$(shell find csrc tests/c -name "*.c"))

.PHONY: check
check: $(OUT)/tests/run $(OUT)/gguf_answers.bin
	GGUF_ANSWERS=$(OUT)/gguf_answers.bin $(RUNNER) $< $(EXPECT)

$(OUT)/gguf_answers.bin: tests/c/gguf_answers.py csrc/pinfer.h
	@mkdir -p $(@D)
	$(PYTHON) $< $@

$(OUT)/tests/run: $(OBJECTS)
	$(CC) $(FLAGS) $(LDFLAGS) $^ -lm -o $@

$(OUT)/%.o: %.c $(shell find csrc tests/c -name "*.h")
	@mkdir -p $(@D)
	$(CC) $(FLAGS) -c $< -o $@
