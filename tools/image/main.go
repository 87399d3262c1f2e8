// Command image builds k3snet's container image. `make image` runs it from
// the top of the checkout.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"k3snet.io/k3snet/tools/image/oci"
)

var (
	arches    = flag.String("arch", "amd64 arm64 arm", "architectures, separated by spaces")
	binDir    = flag.String("bin", "dist", "folder that holds linux-ARCH/k3snet and linux-ARCH/k3snet-daemon")
	debDir    = flag.String("debs", ".tools/debs", "folder for Debian's packages")
	mirror    = flag.String("mirror", "http://deb.debian.org", "server of /debian and /debian-security")
	fetch     = flag.Bool("fetch", true, "download the current packages, rather than use those in -debs")
	fetchOnly = flag.Bool("fetch-only", false, "stop after the download")
	imageName = flag.String("name", "", "the image's full name, as REGISTRY/REPOSITORY:TAG")
	output    = flag.String("o", "dist/k3snet-image.tar", "the OCI archive to write")
	push      = flag.Bool("push", false, "also push to the registry in -name, with the credentials of `docker login` or `podman login`")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	if flag.NArg() > 0 || strings.TrimSpace(*arches) == "" {
		return errors.New(`give the architectures as one argument, such as -arch "amd64 arm64"`)
	}
	// Strict, so that a short name is never pushed to Docker Hub by default.
	tag, err := name.NewTag(*imageName, name.StrictValidation)
	if err != nil && !*fetchOnly {
		return fmt.Errorf("the name %q is not REGISTRY/REPOSITORY:TAG: %w", *imageName, err)
	}
	if *push && tag.RegistryStr() == "localhost" {
		return fmt.Errorf("%s names no registry to push to: set IMAGE=REGISTRY/REPOSITORY:TAG", *imageName)
	}
	var images []v1.Image
	for _, goArch := range strings.Fields(*arches) {
		arch, err := oci.ParseArch(goArch)
		if err != nil {
			return err
		}
		debs := filepath.Join(*debDir, goArch)
		if *fetch {
			fmt.Println("fetching iptables for", goArch)
			if err := oci.FetchDebian(ctx, arch, *mirror, debs); err != nil {
				return err
			}
		}
		if *fetchOnly {
			continue
		}
		img, err := oci.K3snet(arch, ".", filepath.Join(*binDir, "linux-"+goArch), debs)
		if err != nil {
			return err
		}
		images = append(images, img)
	}
	if *fetchOnly {
		return nil
	}
	index, err := oci.Index(images...)
	if err != nil {
		return err
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	if err := oci.WriteArchive(*output, *imageName, index); err != nil {
		return err
	}
	fmt.Printf("wrote %s: %s@%s (%s)\n", *output, *imageName, digest, *arches)
	if *push {
		if err := remote.WriteIndex(tag, index, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
			return fmt.Errorf("push: %w", err)
		}
		fmt.Println("pushed", *imageName)
	}
	return nil
}
