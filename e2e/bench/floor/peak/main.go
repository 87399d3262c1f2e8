// Command peak runs a program, and writes its peak RSS in KiB to a file. The kernel
// counts a parent's RSS towards its child's peak, so the parent must be this small.
//
//	peak FILE PROGRAM
package main

import (
	"log"
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

func main() {
	cmd := exec.Command(os.Args[2])
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		log.Fatal(err)
	}
	peak := int(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)
	if err := os.WriteFile(os.Args[1], []byte(strconv.Itoa(peak)), 0o644); err != nil {
		log.Fatal(err)
	}
}
