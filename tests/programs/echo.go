// The echo program of README.md, on goroutines.
package main

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net"
	"os"
)

const connections, rounds = 4, 2000

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func message(round int) []byte {
	length := 1 + round*round%4096
	if round%100 == 99 {
		length = 100000
	}
	content := make([]byte, length)
	for index := range content {
		content[index] = byte((round + index) % 251)
	}
	return content
}

func serve(address string) {
	listener, err := net.Listen("tcp", address)
	must(err)
	for {
		connection, err := listener.Accept()
		must(err)
		go func() {
			_, err := io.Copy(connection, connection)
			must(err)
			must(connection.Close())
		}()
	}
}

func converse(address string) int {
	connection, err := net.Dial("tcp", address)
	must(err)
	for round := 0; round < rounds; round++ {
		sent := message(round)
		_, err := connection.Write(sent)
		must(err)
		echoed := make([]byte, len(sent))
		_, err = io.ReadFull(connection, echoed)
		must(err)
		if !bytes.Equal(sent, echoed) {
			log.Fatalf("round %d differs", round)
		}
	}
	must(connection.(*net.TCPConn).CloseWrite())
	if _, err := connection.Read(make([]byte, 1)); err != io.EOF {
		log.Fatal("no end of file after the last echo: ", err)
	}
	return rounds
}

func main() {
	address := "127.0.0.1:" + os.Args[2]
	if os.Args[1] == "server" {
		serve(address)
	}
	results := make(chan int)
	for started := 0; started < connections; started++ {
		go func() { results <- converse(address) }()
	}
	echoes := 0
	for ended := 0; ended < connections; ended++ {
		echoes += <-results
	}
	fmt.Println(echoes, "echoes")
}
