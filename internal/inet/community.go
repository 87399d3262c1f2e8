package inet

import (
	"fmt"
	"strconv"
	"strings"
)

// ParseCommunity reads a BGP community: one number for a standard one, or three for a large one.
func ParseCommunity(text string) (numbers []uint32, err error) {
	if known, ok := map[string]uint32{"no-export": 0xffffff01, "no-advertise": 0xffffff02}[text]; ok {
		return []uint32{known}, nil
	}
	fields := strings.SplitN(text, ":", 4)
	bits := map[int]int{2: 16, 3: 32}[len(fields)]
	for _, field := range fields {
		n, err := strconv.ParseUint(field, 10, bits)
		if err != nil || bits == 0 {
			return nil, fmt.Errorf("%.40q is not a community: write two numbers up to 65535 as A:B, three as A:B:C, no-export or no-advertise", text)
		}
		numbers = append(numbers, uint32(n))
	}
	if len(numbers) == 2 {
		return []uint32{numbers[0]<<16 | numbers[1]}, nil
	}
	return numbers, nil
}
