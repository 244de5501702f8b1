"""A real kube-apiserver, and just enough of a kubelet to run the pods that it holds."""
