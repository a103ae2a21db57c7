# MetalLB's resources, which Marline reads as they are. The addresses are those of `marline lab`.
apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata: {name: office, namespace: metallb-system}
spec:
  addresses: [198.18.0.230-198.18.0.239]
  autoAssign: false
---
apiVersion: metallb.io/v1beta1
kind: L2Advertisement
metadata: {name: office, namespace: metallb-system}
spec:
  ipAddressPools: [office]
  interfaces: [eth0]
---
apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata:
  name: public
  namespace: metallb-system
  labels: {reach: world}
spec:
  addresses: [203.0.113.0/28]
  autoAssign: false
  avoidBuggyIPs: true
---
apiVersion: metallb.io/v1beta1
kind: BGPAdvertisement
metadata: {name: public, namespace: metallb-system}
spec:
  ipAddressPoolSelectors:
    - matchLabels: {reach: world}
  communities: [customers]
  peers: [gateway]
---
apiVersion: metallb.io/v1beta1
kind: Community
metadata: {name: names, namespace: metallb-system}
spec:
  communities:
    - {name: customers, value: "64512:100"}
---
apiVersion: metallb.io/v1beta2
kind: BGPPeer
metadata: {name: gateway, namespace: metallb-system}
spec:
  myASN: 64512
  peerASN: 64500
  peerAddress: 198.18.0.1
  holdTime: 30s
  passwordSecret: {name: gateway}
  bfdProfile: quick
---
apiVersion: metallb.io/v1beta1
kind: BFDProfile
metadata: {name: quick, namespace: metallb-system}
spec: {receiveInterval: 200, transmitInterval: 200}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/basic-auth
metadata: {name: gateway, namespace: metallb-system}
stringData: {password: example}
