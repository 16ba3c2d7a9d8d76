// Runs each kind of wait that Go has. test_differential.py describes the argument and the output.
package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"
	"time"
)

const longUnits = 6000

var unit time.Duration

func reportEvent(label string, units int, start time.Time) {
	now := time.Now()
	fmt.Println(units, now.Sub(start).Nanoseconds(), now.UnixNano()-start.UnixNano(), label)
}

// checkWait lets wait time out. Unless wake is nil, it then ends a second wait with wake.
func checkWait(name string, wait func(time.Duration) any, wake func()) {
	start := time.Now()
	reportEvent(fmt.Sprint(name, ": ", wait(2*unit)), 2, start)
	if wake == nil {
		return
	}
	start = time.Now()
	go func() {
		time.Sleep(unit)
		reportEvent(name+": waking", 1, start)
		wake()
	}()
	reportEvent(fmt.Sprint(name, ": ", wait(longUnits*unit)), 1, start)
}

func requireValue[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func checkTimers() {
	checkWait("Sleep", func(timeout time.Duration) any { time.Sleep(timeout); return nil }, nil)
	channel := make(chan string)
	receive := func(timeout time.Duration) any {
		select {
		case value := <-channel:
			return value
		case <-time.After(timeout):
			return "timeout"
		}
	}
	checkWait("select", receive, func() { channel <- "value" })
	checkWait("AfterFunc", func(timeout time.Duration) any {
		time.AfterFunc(timeout, func() { channel <- "fired" })
		return <-channel
	}, nil)
	checkWait("wall-clock deadline", func(timeout time.Duration) any {
		deadline := time.Now().Round(0).Add(timeout) // Round(0) strips the monotonic reading.
		ctx, cancel := context.WithDeadline(context.Background(), deadline)
		defer cancel()
		<-ctx.Done()
		return ctx.Err()
	}, nil)
	start := time.Now()
	ticker := time.NewTicker(unit)
	defer ticker.Stop()
	for count := 1; count <= 3; count++ {
		<-ticker.C
		reportEvent("Ticker", count, start)
	}
}

func checkDescriptors() {
	readByte := func(source interface {
		Read([]byte) (int, error)
		SetReadDeadline(time.Time) error
	}) func(time.Duration) any {
		return func(timeout time.Duration) any {
			source.SetReadDeadline(time.Now().Add(timeout))
			count, err := source.Read(make([]byte, 1))
			return fmt.Sprint(count, os.IsTimeout(err))
		}
	}
	reader, writer, _ := os.Pipe()
	checkWait("pipe", readByte(reader), func() { writer.WriteString(".") })
	listener := requireValue(net.Listen("tcp4", "127.0.0.1:0"))
	client := requireValue(net.Dial("tcp4", listener.Addr().String()))
	server := requireValue(listener.Accept())
	checkWait("socket", readByte(client), func() { server.Write([]byte(".")) })
}

func checkChildren() {
	runSleep := func(timeout, duration time.Duration) error {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		return exec.CommandContext(ctx, "sleep", fmt.Sprint(duration.Seconds())).Run()
	}
	checkWait("child that exits", func(duration time.Duration) any {
		return runSleep(longUnits*unit, duration)
	}, nil)
	checkWait("child that is killed", func(timeout time.Duration) any {
		return runSleep(timeout, longUnits*unit) != nil
	}, nil)
}

func main() {
	unit = time.Duration(requireValue(strconv.Atoi(os.Args[1]))) * time.Millisecond
	signal.Notify(make(chan os.Signal, 1), syscall.SIGWINCH)
	signal.Ignore(syscall.SIGPIPE)
	reportEvent("ready", 0, time.Now())
	checkTimers()
	checkDescriptors()
	checkChildren()
	reportEvent("done", 0, time.Now())
}
