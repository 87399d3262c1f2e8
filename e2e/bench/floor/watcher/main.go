// Command watcher is the benchmark's limit for the daemon: it lists and watches
// Nodes, as protobuf, and throws them away. Its arguments are the API server's
// URL, the file with its certificate and the resource version to watch from.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
)

func main() {
	cert, err := os.ReadFile(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(cert)
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableCompression: true}}
	for _, query := range []string{"resourceVersion=0", "watch=true&resourceVersion=" + os.Args[3]} {
		if err := drain(client, os.Args[1]+"/api/v1/nodes?"+query); err != nil {
			log.Fatal(err)
		}
		fmt.Println("listed")
	}
}

func drain(client *http.Client, url string) error {
	req, err := http.NewRequest("GET", url, nil)
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", "Bearer k3snet")
	req.Header.Set("Accept", "application/vnd.kubernetes.protobuf")
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, resp.Status)
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}
