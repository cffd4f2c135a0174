CFLAGS = -MMD -Iinclude
objects = $(patsubst %.c,%.o,$(sort $(wildcard src/*.c)))

tool: $(objects)
	$(CC) -o $@ $^

-include $(objects:.o=.d)
