"""A real kube-apiserver and its etcd, with TLS and RBAC."""

import base64
import http.client
import itertools
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import rbac
from .addresses import API_LINKS, API_SERVER
from .client import NODES, ApiError, Client
from .etcd import Etcd
from .host import Argument, Host
from .links import link
from .nodes import Object
from .pki import Authority, Identity
from .process import Process
from .programs import find


class ApiServer(Client):
    """Starts in `host` and listens on all its addresses. The object is also the administrator's client."""

    def __init__(
        self,
        host: Host,
        *flags: str,
        address: str = API_SERVER,
        port: int = 6443,
        names: Sequence[str] = (),
        authority: Authority | None = None,
        etcd: Etcd | None = None,
    ) -> None:
        """`flags` come after ours, and `names` are further names and addresses for its certificate."""
        self.directory = host.directory / "api"
        self.directory.mkdir()
        self.authority = authority or Authority(self.directory / "pki")
        self.url = f"https://{address}:{port}"
        admin = self.authority.issue("admin", groups=["system:masters"])
        super().__init__(host, address, port, self.authority.certificate, admin)
        host.on_close.append(self.hang_up)
        self._serials = itertools.count()
        self._links = itertools.count()
        self.admin_kubeconfig = self.kubeconfig_for(admin)
        serving = self.authority.issue("kube-apiserver", hosts=[address, "127.0.0.1", "kubernetes", *names])
        signing = self.authority.issue("service-accounts")
        self.etcd = etcd or Etcd(host, self.directory)
        self.flags = [
            f"--etcd-servers={self.etcd.url}",
            f"--advertise-address={address}",
            f"--secure-port={port}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            f"--client-ca-file={self.authority.certificate}",
            "--authorization-mode=Node,RBAC",
            "--service-account-issuer=https://kubernetes",
            f"--service-account-key-file={signing.certificate}",
            f"--service-account-signing-key-file={signing.key}",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--kubelet-client-certificate={admin.certificate}",
            f"--kubelet-client-key={admin.key}",
            f"--kubelet-certificate-authority={self.authority.certificate}",
            "--kubelet-preferred-address-types=ExternalIP,InternalIP",
            # These two wait for a controller-manager, and there is none.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--allow-privileged",
            # With etcd 3.4 its estimates only time out, and fill the log.
            "--feature-gates=SizeBasedListCostEstimate=false",
            "--delete-collection-workers=8",
            *flags,
        ]
        self._set_up()

    def _set_up(self) -> None:
        self.host.ip(f"address replace {self.address} dev lo")
        self.start()

    # Its life

    def start(self) -> None:
        # Collecting garbage less often saves a good part of the CPU that starting takes.
        self.process = self.host.spawn(find("kube-apiserver"), *self.flags, env={"GOGC": 400})
        self.process.wait_until(self.ready, timeout=120)

    def stop(self) -> None:
        """Kills it, since a graceful end waits a minute for open watches. etcd stays."""
        self.process.kill()
        self.hang_up()

    def restart(self) -> None:
        self.stop()
        self.start()

    def ready(self) -> bool:
        try:
            self.request("GET", "/readyz")
            self.request("GET", "/api/v1/namespaces/default")
        except (ApiError, OSError, http.client.HTTPException):
            return False
        return True

    def compact(self) -> None:
        """Compacts etcd. The watch cache keeps its own history until a restart, or `--watch-cache=false`."""
        self.etcd.compact()

    def reset(self) -> None:
        """Deletes what tests make: Nodes, Leases, cluster roles and admission policies."""
        if not self.process.running:
            self.start()
        for kind in ("validatingadmissionpolicybindings", "validatingadmissionpolicies"):
            self.request("DELETE", f"/apis/admissionregistration.k8s.io/v1/{kind}")
        self.request("DELETE", NODES)
        leases = "/apis/coordination.k8s.io/v1"
        found = self.request("GET", f"{leases}/leases?labelSelector=!apiserver.kubernetes.io/identity")
        for lease in (item["metadata"] for item in found["items"]):
            self.request("DELETE", f"{leases}/namespaces/{lease['namespace']}/leases/{lease['name']}")
        rbac.revoke_all(self)

    # Reaching it

    def connect(self, host: Host, *networks: str) -> None:
        """Gives a host an interface, api0, that leads here and nowhere else. We reach `networks` by it."""
        number = next(self._links) % (API_LINKS.num_addresses // 2)
        near, far = API_LINKS[2 * number], API_LINKS[2 * number + 1]
        link((self.host, f"client{number}", [f"{near}/31"]), (host, "api0", [f"{far}/31"]))
        host.ip(f"route add {self.address} dev api0")
        for network in networks:
            self.host.ip(f"route replace {network} dev client{number}")

    def grant(self, user: str, rules: Sequence[Object]) -> None:
        """Replaces what a user may do, with effect on return."""
        rbac.grant(self, user, rules)

    def token(self, user: str = "kubeletdnat") -> str:
        """A new bearer token, which has the rights granted to `user`."""
        return rbac.token(self, user)

    def kubeconfig(
        self,
        user: str = "kubeletdnat",
        rules: Sequence[Object] = rbac.READ_NODES,
        *,
        token: bool = False,
        embed: bool = True,
        server: str | None = None,
    ) -> Path:
        """A new kubeconfig, in JSON, for a user with just these rules and a certificate or a token."""
        self.grant(user, rules)
        credential = self.token(user) if token else self.authority.issue(user)
        return self.kubeconfig_for(credential, embed=embed, server=server)

    def kubeconfig_for(
        self, credential: Identity | str, *, embed: bool = True, server: str | None = None
    ) -> Path:
        """A new kubeconfig for a certificate or a token. Without `embed` it refers to other files."""
        path = self.directory / f"kubeconfig-{next(self._serials)}"

        def refer(key: str, file: Path) -> Object:
            return (
                {f"{key}-data": base64.b64encode(file.read_bytes()).decode()} if embed else {key: str(file)}
            )

        if isinstance(credential, Identity):
            user = refer("client-certificate", credential.certificate) | refer("client-key", credential.key)
        elif embed:
            user = {"token": credential}
        else:
            path.with_suffix(".token").write_text(credential)
            user = {"tokenFile": str(path.with_suffix(".token"))}
        cluster = {"server": server or self.url} | refer("certificate-authority", self.authority.certificate)
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        path.write_text(json.dumps(config, indent=2))
        return path

    def kubectl(self, *args: Argument, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs kubectl as the administrator, in the API server's host, with the options of `Host.run`."""
        return self.host.run(find("kubectl"), f"--kubeconfig={self.admin_kubeconfig}", *args, **options)

    def spawn_kubectl(self, *args: Argument) -> Process:
        """The same in the background, for `logs -f` and `port-forward`."""
        return self.host.spawn(find("kubectl"), f"--kubeconfig={self.admin_kubeconfig}", *args)
