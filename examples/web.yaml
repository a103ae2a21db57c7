# A web server on every node of a lab, behind an address on the lab's LAN.
apiVersion: marline.dev/v1
kind: LoadBalancerPool
metadata:
  name: lan
spec:
  addresses: [198.18.0.200-198.18.0.220, "2001:db8::100/120"]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: localhost/busybox:lab
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          command:
            - sh
            - -c
            - echo "Hello from $HOSTNAME on $NODE" >/tmp/index.html && exec httpd -f -p 8080 -h /tmp
          readinessProbe:
            httpGet: {port: 8080}
            periodSeconds: 1
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: LoadBalancer
  ipFamilyPolicy: PreferDualStack
  # The node that holds the address answers with its own pod, which sees the client's address.
  externalTrafficPolicy: Local
  selector: {app: web}
  ports:
    - {port: 80, targetPort: 8080}
