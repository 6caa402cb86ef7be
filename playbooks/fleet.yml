# Gathers one file from each host, then holds each to a rig file. docs/provisioning.md explains it.
#
#   ansible-playbook -i inventory fleet.yml -e "rig='$PWD/rig.toml' snapshots='$PWD/snapshots'"
#
# Only the control machine needs pcietopo. Hosts without it give lspci's output.
- name: Gather and check the PCIe topology
  hosts: all
  gather_facts: false
  vars:
    host_file: "{{ snapshots }}/{{ inventory_hostname }}"
  tasks:
    - name: Insist on absolute paths
      ansible.builtin.assert:
        that:
          - snapshots | default('') is abs
          - rig | default('/') is abs
        fail_msg: Give -e snapshots=/a/folder, and for the gate -e rig=/a/rig.toml.
        quiet: true

    - name: Make the folder, and drop old files, so that a silent host does not look healthy
      delegate_to: localhost
      become: false
      ansible.builtin.file:
        path: "{{ item.path }}"
        state: "{{ item.state }}"
      loop:
        - { path: "{{ snapshots }}", state: directory }
        - { path: "{{ host_file }}.json", state: absent }
        - { path: "{{ host_file }}.lspci", state: absent }

    # Only root can read ACS.
    - name: Take a snapshot
      become: true
      ansible.builtin.command: "{{ pcietopo_command | default('pcietopo') }} snapshot"
      register: snapshot
      changed_when: false
      failed_when: false

    - name: Or run lspci
      when: snapshot.rc | default(1) != 0
      become: true
      ansible.builtin.command: "{{ lspci_command | default('lspci') }} -Dvvvnnxxxx"
      register: listing
      changed_when: false

    - name: Keep it on the control machine
      delegate_to: localhost
      become: false
      ansible.builtin.copy:
        content: "{{ snapshot.stdout if listing is skipped else listing.stdout }}\n"
        dest: "{{ host_file }}.{{ 'json' if listing is skipped else 'lspci' }}"
        mode: "0644"
      register: kept

    - name: Hold it to the rig file
      when: rig is defined
      delegate_to: localhost
      become: false
      ansible.builtin.command:
        argv: [pcietopo, check, --from, "{{ kept.dest }}", --expect, "{{ rig }}"]
      changed_when: false
