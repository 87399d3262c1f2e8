package whois

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

var kindsByWord = map[string]Kind{"pod": IsPod, "pods": IsPod, "po": IsPod, "service": IsService, "services": IsService, "svc": IsService}

// ParseName reads [pod/|svc/][NAMESPACE/]NAME. Without a namespace it takes the given one.
func ParseName(text, namespace string) (Party, error) {
	p, rest := Party{Namespace: namespace}, strings.ToLower(strings.TrimSpace(text))
	if word, after, cut := strings.Cut(rest, "/"); cut && kindsByWord[word] != "" {
		p.Kind, rest = kindsByWord[word], after
	}
	if before, after, cut := strings.Cut(rest, "/"); cut {
		p.Namespace, rest = before, after
	}
	p.Name = rest
	if len(validation.IsDNS1123Label(p.Namespace))+len(validation.IsDNS1123Subdomain(p.Name)) > 0 {
		return p, fmt.Errorf("%.80q in the namespace %.80q is not a name such as db, shop/db, pod/db or svc/shop/db", text, namespace)
	}
	return p, nil
}

// ParsePod is ParseName for a pod.
func ParsePod(text, namespace string) (Party, error) {
	p, err := ParseName(text, namespace)
	if err == nil && p.Kind == IsService {
		err = fmt.Errorf("%.80q is a Service; name a pod", text)
	}
	p.Kind = IsPod
	return p, err
}
